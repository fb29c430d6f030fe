"""What can change in place, in no attribute: telling that it has, and the tables of pandas."""

"""What is particular to another library, one file for each. None imports its library before the script has."""

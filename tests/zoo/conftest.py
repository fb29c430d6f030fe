from tests.forking import CONTEXT, PRELOADED

collect_ignore = ["programs"]  # Only the processes that run them import them.


def pytest_collection_finish(session):
    """New processes are forked from one that has imported the chosen programs, and has built none."""
    modules = {module for item in session.items for mark in item.iter_markers("programs") for module in mark.args}
    CONTEXT.set_forkserver_preload([*PRELOADED, "tests.zoo.running", *sorted(modules)])

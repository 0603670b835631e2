import pytest


@pytest.fixture(autouse=True)
def _sure_hits(sure_hits):
    """These tests count the tokens that come from storage. One that wants a deadline to pass sets its own."""

import pytest

from tfrl.graph import reuse


@pytest.fixture
def functions_by_name(monkeypatch):
    """Those that were made ready for a call by name."""
    found, register = {}, reuse.registered

    def registered(function):
        twin = register(function)
        return found.setdefault(twin.name, twin)

    monkeypatch.setattr(reuse, "registered", registered)
    return found

import pytest

from tfrl.graph import reuse


@pytest.fixture
def functions_by_name(monkeypatch):
    """Those that were made ready for a call by name."""
    found, register = {}, reuse.registered

    def registered(function):
        shared = register(function)
        return found.setdefault(shared.name, shared)

    monkeypatch.setattr(reuse, "registered", registered)
    return found

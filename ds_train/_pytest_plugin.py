"""Lets the checkout's tests take `--reference-dir DIR`. It does nothing anywhere else.

pytest takes the value of an option that it does not know yet for a folder of tests, and then finds
neither the project's settings nor the conftest.py that declares the option. Only an installed
plugin runs early enough to start it again with `--reference-dir=DIR`.
"""

import pytest

_OPTION = "--reference-dir"


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    config = pluginmanager.get_plugin("pytestconfig")
    assert isinstance(config, pytest.Config)
    arguments = list(config.invocation_params.args)
    is_checkout = (config.invocation_params.dir / "ds_train" / "_pytest_plugin.py").exists()
    if is_checkout and _OPTION in arguments[:-1]:
        at = arguments.index(_OPTION)
        arguments[at : at + 2] = [f"{_OPTION}={arguments[at + 1]}"]
        raise SystemExit(pytest.main(arguments))

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("one_graph") and torch.__version__ < "2.13":
        pytest.skip("an older torch cannot trace the package into one graph")

"""What the two views of the traversal find, and under which paths."""

import logging
from types import SimpleNamespace

import numpy
import torch
from torch import nn

from pytest_accelbench.state.objects import is_module, values_in, walk


def tensor_nodes(root, **options):
    return [node.path for node in walk(root, "root", **options) if torch.is_tensor(node.value)]


def values(root, **options):
    return {path: value for path, value in values_in(root, "root", **options) if value is not None}


def test_walk_lists_a_shared_tensor_once_and_values_in_at_each_place():
    x = torch.ones(1)
    box = SimpleNamespace(a=x, rows=[x])
    box.itself = box
    assert tensor_nodes(box) == ["root.a"]
    assert list(values(box)) == ["root.a", "root.rows[0]"]


def test_parameters_have_the_paths_that_torch_gives_them():
    model = nn.Sequential(nn.Linear(1, 1))
    expected = [name for name, _ in model.named_parameters("root")]
    assert tensor_nodes(model) == expected
    assert [path for path, value in values(model).items() if torch.is_tensor(value)] == expected


def test_what_is_skipped_is_listed_but_not_looked_into():
    model = nn.Linear(1, 1)
    assert [node.path for node in walk([model], "root", is_module)] == ["root", "root[0]"]
    assert values([model], skip=is_module) == {"root[0]": model}


def test_a_closure_is_followed_only_inside_a_module():
    weight, model = nn.Parameter(torch.ones(1)), nn.Module()
    model.forward = lambda x: x * weight
    assert tensor_nodes(model) == ["root.forward.weight"]
    assert tensor_nodes(model.forward) == []


def test_arrays_functions_and_loggers_are_single_values():
    box = SimpleNamespace(array=numpy.ones(2), function=lambda: None, log=logging.getLogger("mine"))
    assert list(values(box)) == ["root.array", "root.function", "root.log"]


def test_a_long_list_of_numbers_is_one_value_inside_an_object():
    numbers = list(range(1001))
    assert values(SimpleNamespace(rows=numbers)) == {"root.rows": tuple(numbers)}
    assert values(numbers, as_object=True) == {"root": tuple(numbers)}
    assert len(values(numbers)) == 1001


def test_a_tensor_in_a_containers_attribute_is_found_after_its_items():
    class Batch(dict):
        pass

    batch = Batch(ids=torch.ones(1))
    batch.mask, batch.label = torch.ones(1), "text"
    assert list(values(batch)) == ["root['ids']", "root.mask"]

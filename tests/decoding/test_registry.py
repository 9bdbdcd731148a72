import itertools

import pytest
from pydantic import create_model

from sharpserve.decoding import Method, ModelInfo, register_method
from sharpserve.decoding.methods.plain import Plain
from sharpserve.decoding.registry import METHODS, get_custom_methods
from sharpserve.errors import StartupError


def define_method(name="custom", *, base=Plain, module="user_code", **fields):
    return create_model("Custom", __base__=base, __module__=module, method=(str, name), **fields)


def test_redefined_class_replaces_its_registration():
    assert get_custom_methods() == []
    for method_class in (define_method(), define_method()):
        assert register_method(method_class) is METHODS["custom"] is method_class
        assert get_custom_methods() == [method_class]


@pytest.mark.parametrize(
    ("method_class", "error", "message"),
    [
        (Plain(), TypeError, "subclass of Method"),
        (define_method(...), ValueError, "must declare its name"),
        (define_method("a:b"), ValueError, "must declare its name"),
        (define_method("dola"), ValueError, r"already the name of .*\.Dola"),
        (define_method(base=Method), TypeError, "must implement process_logits"),
        (define_method(layers=(list[int], [1])), TypeError, "layers must be hashable"),
        (define_method(prompt_length=(int, 1)), ValueError, "prompt_length is reserved"),
    ],
)
def test_invalid_method_is_rejected(method_class, error, message):
    original = dict(METHODS)
    with pytest.raises(error, match=message):
        register_method(method_class)
    assert original == METHODS


def test_class_that_another_process_cannot_import_is_reported():
    class Local(Plain):
        method: str = "custom"

    for method_class in (Local, define_method(module="__main__")):
        register_method(method_class)
        with pytest.raises(StartupError, match=f"{method_class.__name__}. Move the class to the top level"):
            get_custom_methods()
        del METHODS["custom"]


@pytest.mark.parametrize("num_layers", [2, 32])
@pytest.mark.parametrize("method_class", METHODS.values())
def test_search_grid_has_only_valid_settings(method_class, num_layers):
    model = ModelInfo(num_layers, 4, 10, False, {})
    grid = method_class.get_search_grid(model)
    for values in itertools.product(*grid.values()):
        settings = method_class.get_model_defaults(model) | dict(zip(grid, values, strict=True))
        assert method_class.model_validate(settings, context=model).model_dump(exclude_unset=True) == settings

import pytest

from ehr_models.errors import InputError
from studies.engine.space import Range, Space

DEFAULTS = {"model": "a", "lr": 0.1, "layers": 2, "a.size": 8, "b.size": 16, "b.heads": 4}


def read(tmp_path, text, **flags):
    path = tmp_path / "space.toml"
    path.write_text(text, encoding="utf-8-sig")
    return Space.read(path, DEFAULTS, {"lr": [1.0, 2.0]}, **flags)


def test_a_file_gives_choices_ranges_and_fixed_values(tmp_path):
    space = read(tmp_path, "lr = {low = 0.01, high = 1, log = true}\nlayers = [1, 3, 3]\nsize = 5")
    assert space.dimensions == {"lr": Range(0.01, 1.0, log=True), "layers": [1, 3]}
    assert space.settings({"lr": 0.5, "layers": 3}) == {"model": "a", "lr": 0.5, "layers": 3, "size": 5}
    assert space.grid() is None
    assert space.default_point() is None


def test_a_models_own_settings_hold_only_for_it(tmp_path):
    space = read(tmp_path, "size = [1, 2]\nheads = [2, 4]\n[b]\nsize = 3", model=("a", "b"))
    shown = [
        {key: value for key, value in space.settings(one).items() if key not in ("lr", "layers")}
        for one in space.grid()
    ]
    assert shown == [
        {"model": "a", "size": 1},
        {"model": "a", "size": 2},
        {"model": "b", "size": 3, "heads": 2},
        {"model": "b", "size": 3, "heads": 4},
    ]
    assert space.default_settings(shown[2]) == {"model": "b", "lr": 0.1, "layers": 2, "size": 16, "heads": 4}


def test_the_default_point_is_the_papers():
    space = Space(DEFAULTS, {"lr": Range(0.01, 1.0), "size": [4, 8], "layers": Range(1, 3)})
    assert space.default_point() == {"lr": 0.1, "layers": 2, "size": 8}
    other = Space(DEFAULTS | {"b.lr": 0.5}, {"model": "b", "lr": Range(0.01, 1.0)}, identifying=["model"])
    assert other.default_point() == {"lr": 0.5}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("layer = 3", "Did you mean layers"),
        ("c.size = 3", "not a setting"),
        ("layers = 2.5", "whole number"),
        ('lr = "0.1"', "must be a number"),
        ("lr = nan", "must be a number"),
        ("lr = []", "empty list"),
        ("lr = {low = 1, high = 0.1}", "low must be below high"),
        ("lr = {low = 0, high = 1, log = true}", "above 0"),
        ("lr = {min = 0, max = 1}", "must look like"),
        ("model = {low = 1, high = 2}", "not a number"),
        ("lr: 0.1", "not TOML"),
    ],
)
def test_mistakes_are_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_a_flag_and_a_file_cannot_both_set_a_key(tmp_path):
    with pytest.raises(InputError, match="both"):
        read(tmp_path, 'model = "b"', model="a")


def test_every_choice_and_end_is_checked():
    seen = []
    Space(DEFAULTS, {"model": ["a", "b"], "lr": Range(0.5, 2.0), "b.heads": [1, 7]}).check(seen.append)
    assert {one["lr"] for one in seen} == {0.5, 2.0}
    assert {one.get("heads") for one in seen} == {None, 1, 7}


def test_a_huge_grid_is_refused_quickly():
    assert Space(DEFAULTS, {"layers": Range(1, 10**12), "size": Range(1, 10**12)}).grid() is None

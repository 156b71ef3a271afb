import json

import pytest

from input_pipeline._src.state.codec import VERSION
from tests import frozen
from tests.frozen import corrected, generated, streams
from tests.support.loading import digests, iterator, take

CASES = {
    f"{path.parent.name} {name}": case
    for path in sorted(frozen.HERE.glob("v*/cases.json"))
    for name, case in json.loads(path.read_text()).items()
}
STREAMS = json.loads((streams.V1 / "streams.json").read_text())


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return generated.Folders(tmp_path_factory.mktemp("generated"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    frozen.write_large(folder := tmp_path_factory.mktemp("large"))
    return folder


def test_every_format_version_has_its_fixtures():
    assert {name.split()[0] for name in CASES} == {f"v{version}" for version in range(1, VERSION + 1)}


@pytest.mark.parametrize("name", CASES)
def test_a_saved_state_resumes_to_the_same_batches(large, name):
    case = CASES[name]
    train = iterator(**frozen.resolve(case["keys"], large))
    if "large" in name:  # These were saved at the usual sizes, so a new run reaches them too.
        assert digests(take(train, frozen.BEFORE + 2))[frozen.BEFORE :] == case["digests"][:2]
    train.set_state(case["state"])
    assert len(case["digests"]) > 3
    assert digests(take(train, frozen.AFTER)) == case["digests"]


@pytest.mark.parametrize("name", streams.CASES)
@pytest.mark.large
def test_a_run_gives_the_released_batches_from_step_0_and_from_released_states(folders, name):
    expected = STREAMS[name]["digests"]
    batches, steps = streams.start(name, folders)
    with batches:
        assert digests(take(batches, steps)) == expected
        for step, state in STREAMS[name]["states"].items():
            batches.set_state(state)
            assert digests(take(batches, steps and steps - int(step))) == expected[int(step) :]


@pytest.mark.parametrize("path", sorted(frozen.HERE.glob("v*/carried.json")), ids=lambda path: path.parent.name)
@pytest.mark.parametrize("name", frozen.CARRIED)
def test_a_state_from_the_middle_of_a_correction_resumes_to_the_same_batches(tmp_path, path, name):
    case = json.loads(path.read_text())[name]
    train = iterator(**corrected.CASES[name](tmp_path))
    train.set_state(case["state"])
    assert digests(take(train, frozen.AFTER)) == case["digests"]

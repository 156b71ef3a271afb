import json
import shutil

import pytest

from input_pipeline._src.commands import main
from input_pipeline._src.state.codec import VERSION
from tests import frozen
from tests.frozen import campaigns, generated, streams
from tests.support.loading import digests, iterator, take, through_json

CASES = {
    f"{path.parent.name} {name}": case
    for path in sorted(frozen.HERE.glob("v*/cases.json"))
    for name, case in json.loads(path.read_text()).items()
}
# Its ids are past its tokenizer's, which is refused now.
SETTLING_KEYS = {"v2 c4_mlperf": {"vocab_size": 50000}}
CAMPAIGNS = json.loads((campaigns.V2 / "campaigns.json").read_text())
STREAMS = json.loads((streams.V1 / "streams.json").read_text())


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return generated.Folders(tmp_path_factory.mktemp("generated"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    frozen.write_large(folder)
    return folder


def test_every_format_version_has_its_fixtures():
    assert {name.split()[0] for name in CASES} == {
        f"v{version}" for version in range(1, VERSION + 1)
    }


@pytest.mark.parametrize("name", CASES)
def test_a_saved_state_resumes_to_the_same_batches(large, name):
    case = CASES[name]
    train = iterator(**frozen.resolve(case["keys"], large) | SETTLING_KEYS.get(name, {}))
    if "large" in name:  # These were saved at the usual sizes, so a new run reaches them too.
        assert digests(take(train, frozen.BEFORE + 2))[frozen.BEFORE :] == case["digests"][:2]
    train.set_state(case["state"])
    assert len(case["digests"]) > 3
    assert digests(take(train, frozen.AFTER)) == case["digests"]


@pytest.mark.parametrize("name", streams.CASES)
@pytest.mark.large
def test_a_run_gives_the_released_batches_from_step_0_and_from_released_states(folders, name):
    expected = STREAMS[name]["digests"]
    batches, steps = streams.start(name, folders, as_released=True)
    with batches:
        assert digests(take(batches, steps)) == expected
    batches, steps = streams.start(name, folders)
    with batches:
        for step, state in STREAMS[name]["states"].items():
            batches.set_state(state)
            assert (
                digests(take(iter(batches.__next__, None), steps and steps - int(step)))
                == expected[int(step) :]
            )


@pytest.mark.parametrize("name", campaigns.UNCHANGED)
def test_a_state_from_the_middle_of_a_campaign_resumes_to_the_same_batches(name):
    _, keys = campaigns.UNCHANGED[name][-1]
    expected = CAMPAIGNS[name]["digests"]
    assert len(expected) > 2
    with campaigns.open_leg(keys) as batches:
        batches.set_state(CAMPAIGNS[name]["state"])
        # A loop over evaluation itself would start a new pass.
        onward = iter(batches.__next__, None)
        migrated = batches.get_state()
        assert digests(take(onward, 1)) == expected[:1]
        after_one = batches.get_state()
        assert digests(take(onward, campaigns.FROZEN_STEPS - 1)) == expected[1:]
        assert batches.stats()["rows_repeated"] == 0
        for step, state in enumerate([migrated, after_one]):
            batches.set_state(through_json(state))
            assert digests(take(iter(batches.__next__, None), 2)) == expected[step : step + 2]


def test_prepare_leaves_a_released_folder_as_it_is(tmp_path, capsys):
    shutil.copytree(campaigns.DATA / "prepared", tmp_path / "prepared")
    assert main(["prepare", *campaigns.PREPARE, "--output", str(tmp_path / "prepared")]) == 1
    assert "an earlier release prepared. If that is finished, train" in capsys.readouterr().err
    released = {path.name: path.read_bytes() for path in (campaigns.DATA / "prepared").iterdir()}
    assert {path.name: path.read_bytes() for path in (tmp_path / "prepared").iterdir()} == released

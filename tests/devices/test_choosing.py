"""The exchange is tried at the start, and the all-reduce takes over if the staged one is unfit."""

import logging

import jax
import pytest

from input_pipeline._src.devices import routes
from input_pipeline._src.devices.programs import BatchProgram
from tests.support.data import id_documents, write
from tests.support.hosts import outcome, run_hosts, whole
from tests.support.loading import digests, iterator, load

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("small_windows")]


def _with_faults(files):
    routes.STAGE_BYTES = -(10**9)  # As in a pod, `auto` prefers stages.
    warnings = []
    handler = logging.Handler()
    handler.emit = lambda record: warnings.append(record.msg % record.args)
    logging.getLogger("input_pipeline").addHandler(handler)
    through = BatchProgram._through

    def refuse_on_one_host(program, stage, rows):
        if jax.process_index() == 1:
            raise NotImplementedError("all-to-all is not supported here")
        return through(program, stage, rows)

    def spoil_one_device(program, stage, rows):
        is_spoilt = jax.lax.axis_index(program.row_axes) == 3
        return through(program, stage, rows).at[:, 5].add(is_spoilt.astype(int))

    def run(way):
        warnings.clear()
        train = iterator(files, data_exchange=way)
        [compiled] = train._stream._exchange.compiled.values()
        text = compiled.as_text()
        return {
            "digests": digests(whole(train, 12)),
            "is_staged": "all-to-all" in text,
            "has_loop": " while(" in text,
            "warnings": list(warnings),
        }

    results = {"auto": run("auto"), "all_reduce": run("all_reduce")}
    for name, fault in (("refused", refuse_on_one_host), ("wrong", spoil_one_device)):
        BatchProgram._through = fault
        results[name] = run("auto")
        results[f"{name}, staged"] = outcome(lambda: run("staged"))
    return results


def test_an_exchange_that_is_refused_or_wrong_on_one_host_is_replaced_on_all(tmp_path):
    files = write(tmp_path / "a.jsonl", id_documents(400))
    first, second = run_hosts(_with_faults, 2, 2, files=files)
    assert first == second
    for name in ("auto", "all_reduce", "refused", "wrong"):
        assert first[name]["digests"] == digests(load(files))[:12]
        assert first[name]["is_staged"] == (name == "auto")
        assert not first[name]["has_loop"]
    assert first["auto"]["warnings"] == first["all_reduce"]["warnings"] == []
    for name, reason in (("refused", "is not supported here"), ("wrong", "wrong rows on host 1")):
        [warning] = first[name]["warnings"]
        assert "all-reduce" in warning and reason in warning
        kind, message = first[f"{name}, staged"]
        assert kind == "DataError" and reason in message and "data_exchange=auto" in message

"""Finds documents by a value or a phrase, and the steps and rows that trained on them."""

import argparse
import collections
import functools
from pathlib import Path

from ..base import ConfigError, Json, redact
from ..config import Config, Exclusion, load_config
from ..formats import ReadOptions
from ..replay import Delivery, History, Match, Query, refuse_vain_search, search, trace
from ..sources import ExcludedValues
from . import terminal
from .exclusion_list import advice_on_list, refuse_list_in_use, write_exclusions
from .past_run import add_run, history_of, local_output

_MOST_SHOWN_DELIVERIES = 8
_SHOWN_CHARACTERS = 80
_STATUS_TEXTS = {
    "held_out": "held out for evaluation",
    "excluded": "excluded by this config",
    "filtered": "dropped by this config's filters",
    "to_come": "still to come at step {until_step:,}. To look further, give --until",
    "passed": "passed over: it gave no row, or its step was skipped",
}


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser)
    add_run(parser)
    many: dict[str, Json] = {"action": "append", "default": []}
    parser.add_argument(
        "--where", type=_pair, metavar="COLUMN=VALUE", help="may be repeated", **many
    )
    parser.add_argument("--text", metavar="PHRASE", help="matched exactly; may be repeated", **many)
    parser.add_argument(
        "--where-file", type=_pair, metavar="COLUMN=FILE", help="with one value a line", **many
    )
    parser.add_argument("--text-file", metavar="FILE", help="with one phrase a line", **many)
    parser.add_argument(
        "--until",
        type=terminal.positive_int,
        metavar="STEP",
        help="look at the steps before this; default: the last checkpoint's, or the key steps",
    )
    parser.add_argument(
        "--write-exclusions",
        type=_pair_with_output,
        metavar="COLUMN=FILE",
        help="write the matches' values of a column, as a list for train_exclude",
    )


def _pair(text: str) -> tuple[str, str]:
    column, _, value = text.partition("=")
    if not column or not value.strip():
        raise argparse.ArgumentTypeError(f"{redact(text)!r} lacks a side of its =, as in id=doc-7")
    return column, value


def _pair_with_output(text: str) -> tuple[str, str]:
    column, path = _pair(text)
    return column, local_output(path)


def run(arguments: argparse.Namespace) -> None:
    config = load_config(*arguments.config)
    phrases = _phrases(arguments)
    if not (phrases or arguments.where or arguments.where_file):
        raise ConfigError("Say what to find, with --where, --text, --where-file or --text-file.")
    history = history_of(arguments, config)
    if arguments.write_exclusions:
        refuse_list_in_use(history.today, path=arguments.write_exclusions[1])
    query = Query(
        values=_values(arguments, history.today.makers[0].files.options),
        phrases=phrases,
        shown_columns=(arguments.write_exclusions or ())[:1],
    )
    batches = _batches_to_look_at(arguments, config, history)
    with terminal.progress_bar(not arguments.json) as bar:
        track = functools.partial(bar.track, description="searching")
        found = search(history.today, query, track)
        refuse_vain_search(history.today, query, found)
        if arguments.write_exclusions:  # A replay that fails must not lose the search.
            write_exclusions(found.matches, *arguments.write_exclusions)
        matches = found.matches
        evaluation = history.evaluation_data()
        if evaluation:
            matches = matches + search(evaluation, query, track).matches
        replaying = bar.add_task("replaying, at most", total=batches)
        traced = trace(history, matches, batches, lambda: bar.advance(replaying))

    report = {
        "matches": list(map(_describe, matches, traced.deliveries, traced.is_to_come)),
        "until_step": batches // history.per_step,
        "replayed_steps": traced.replayed_batches // history.per_step,
        "unsearched_sources": found.unsearched,
        "removed_sources": history.removed_sources(),
    }
    if arguments.json:
        terminal.print_json(report)
        return
    _show(report)
    if arguments.write_exclusions:
        terminal.say(advice_on_list(history.today, *arguments.write_exclusions))


def _phrases(arguments: argparse.Namespace) -> list[str]:
    if not all(phrase.strip() for phrase in arguments.text):
        raise ConfigError("--text is blank, which nearly every record holds. Give a phrase.")
    phrases = list(arguments.text)
    for path in arguments.text_file:
        try:
            lines = Path(path).read_text("utf-8-sig").split("\n")
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"--text-file {path} cannot be read as UTF-8: {error}") from None
        phrases += [line.strip() for line in lines if line.strip()]
    return list(dict.fromkeys(phrases))


def _values(arguments: argparse.Namespace, options: ReadOptions) -> dict[str, ExcludedValues]:
    """Returns what is looked for in each column."""
    lists = collections.defaultdict(list)
    for column, value in arguments.where:
        lists[column].append(ExcludedValues.of_values([value]))
    for column, path in arguments.where_file:
        exclusion = Exclusion(column=column, path=path, key="--where-file")
        lists[column].append(ExcludedValues(exclusion, options))
    return {column: ExcludedValues.union(own) for column, own in lists.items()}


def _batches_to_look_at(arguments: argparse.Namespace, config: Config, history: History) -> int:
    if arguments.until:
        return arguments.until * history.per_step
    if arguments.checkpoint:
        return history.intervals[-1].first_batch
    if config.steps < 1:
        raise ConfigError(f"steps={config.steps} does not say where the run ends. Give --until.")
    return config.steps * history.per_step


def _describe(match: Match, deliveries: list[Delivery], is_to_come: bool) -> terminal.Report:
    if deliveries:
        status = "trained"
    elif match.left_out:
        status = match.left_out
    else:
        status = "to_come" if is_to_come else "passed"
    places = dict.fromkeys((each.step, each.row) for each in deliveries)
    return {
        "source": match.source,
        "file": redact(match.origin.path),
        "record": match.origin.record,
        "trained": [{"step": step, "row": row} for step, row in places],
        "pieces": [each._asdict() for each in deliveries],
        "status": status,
        "columns": terminal.plain(match.columns),
        "phrases": match.phrases,
    }


def _show(report: terminal.Report) -> None:
    for match in report["matches"]:
        terminal.say(
            f"{match['file']}, {match['record']}, of the source {match['source']!r}", "cyan"
        )
        for name, value in match["columns"].items():
            terminal.say(f"  {name}: {str(value)[:_SHOWN_CHARACTERS]}")
        for phrase in match["phrases"]:
            terminal.say(f"  holds: {phrase[:_SHOWN_CHARACTERS]}")
        trained = match["pieces"]
        for each in trained[:_MOST_SHOWN_DELIVERIES]:
            extent = f"{each['tokens']:,} tokens from token {each['first_token']:,}"
            terminal.say(f"  trained at step {each['step']}, row {each['row']}: {extent}")
        if len(trained) > _MOST_SHOWN_DELIVERIES:
            terminal.say(f"  and {len(trained) - _MOST_SHOWN_DELIVERIES:,} more; --json has all")
        if not trained:
            terminal.say("  " + _STATUS_TEXTS[match["status"]].format(**report))
    trained_on = sum(match["status"] == "trained" for match in report["matches"])
    terminal.say(
        f"Matches: {len(report['matches']):,}. Trained on before step {report['until_step']:,}: "
        f"{trained_on:,}. Steps replayed: {report['replayed_steps']:,}.",
        "bold",
    )
    if report["unsearched_sources"]:
        names = ", ".join(report["unsearched_sources"])
        terminal.say(
            f"Not searched in full, since they lack the columns or hold no text: {names}", "yellow"
        )
    if report["removed_sources"]:
        names = ", ".join(report["removed_sources"])
        terminal.say(
            f"Not searched, although the run trained on them: {names}. To search them, put them "
            "back in the config with weight 0.",
            "yellow",
        )

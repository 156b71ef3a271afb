"""Works out the settings of an earlier part of a run, from today's and a state of that time.

A state keeps the row length, the filters, the limits on length, the rule for long records, the
batch size, the weights that are numbers, and the keys that end the data. They replace today's.
"""

import json
from fractions import Fraction
from typing import NamedTuple

from ..base import ConfigError
from ..config import Config, DataSettings, SourceSpec, parse_weight, resolve
from ..sources import NOT_KNOWN, Source, choose_rule
from ..state import SavedSource, State, saved_names
from ..stream import ListedSources

_MANY_DEVICES = 1 << 20  # enough that any per_device_batch_size gives a whole number of rows


class PastKeys(NamedTuple):
    """The settings under which a state was saved, with today's names for the sources."""

    settings: DataSettings
    is_certain: bool  # False if a state of an older format has only some digits of a weight


def unsized(config: Config, train: bool) -> DataSettings:
    """Returns a config's settings with some batch size, so that no mesh is needed."""
    keys = {"global_batch_size": None, "enable_rampup_batch_size": False}
    return resolve(config.model_copy(update=keys), train, devices=_MANY_DEVICES)


def sized_by(config: Config, state: State) -> DataSettings:
    """Returns the settings of training, with the batch size of a state."""
    settings = unsized(config, train=True)
    batching = settings.schedule.batching._replace(
        rows=state.batch_rows, loaded_rows=state.batch_rows, ramp=state.ramp
    )
    return settings._replace(schedule=settings.schedule._replace(batching=batching))


def past_keys(
    config: Config, today: ListedSources, then: State, is_for_replay: bool = True
) -> PastKeys:
    """Raises if the run then had something that neither the state nor today's config has.

    Unless it `is_for_replay`, it leaves out what does not decide where a record lies.
    """
    present = then.present_sources
    names = saved_names(today.beginning().sources, then.sources)
    names = {name: saved for name, saved in names.items() if saved in present}
    missing = [name for name in present if name not in names.values()]
    if missing and (is_for_replay or not names):
        raise ConfigError(
            f"It had the source {missing[0]!r}. It may be enough to put that back with weight 0."
        )

    recipe = next(iter(present.values())).recipe
    lengths: dict[str, object] = {"max_target_length": recipe.row_length}
    if recipe.prompt_length:
        lengths["dpo"] = config.dpo | {"max_prompt_length": recipe.prompt_length}
    settings = _with_schedule_of(sized_by(config.model_copy(update=lengths), then), then)

    specs = []
    is_certain = True
    for spec, source in zip(settings.sources, today.sources, strict=True):
        if spec.name not in names:
            continue
        saved = present[names[spec.name]]
        is_share_known = saved.identity.exact_share or saved.identity.weight == spec.share_text
        is_certain = is_certain and bool(is_share_known)
        spec = _with_recipe_of(spec, source, saved)
        if is_for_replay:
            spec = _with_share_of(_with_exclusions_of(spec, source, saved), saved)
        specs.append(spec)
    return PastKeys(settings._replace(sources=specs), is_certain)


def _with_schedule_of(settings: DataSettings, then: State) -> DataSettings:
    if not then.schedule_keys:  # An older format has none.
        return settings
    schedule = settings.schedule.with_saved_keys(then.schedule_keys)
    return settings._replace(schedule=schedule, token_file_unit=schedule.unit)


def _with_recipe_of(spec: SourceSpec, today: Source, saved: SavedSource) -> SourceSpec:
    """Gives a source the filters, the limits on length and the rule for long records it had."""
    recipe = saved.recipe
    spec = spec._replace(lengths=recipe.lengths)
    if recipe.filters != spec.filters:
        spec = spec._replace(filters=recipe.filters, filters_key="the state's filters")

    rule = choose_rule(recipe.long_records, spec, today.listing, today.settings)
    if rule != today.long_records:
        spec = spec._replace(long_records=rule)
    elif spec.long_records is None:  # An earlier state must not bring a default of its own.
        spec = spec._replace(long_records="auto")
    return spec


def _with_exclusions_of(spec: SourceSpec, today: Source, saved: SavedSource) -> SourceSpec:
    """Removes today's exclusions if the source had none. A state keeps only their fingerprint."""
    excluded = saved.identity.excluded
    if excluded == NOT_KNOWN:
        excluded = today.identity.excluded if saved.delivered.excluded_documents else ""
    if not excluded:
        return spec._replace(exclusions=())
    if excluded != today.identity.excluded:
        raise ConfigError(f"It excluded other values from {spec.name!r} than this config does.")
    return spec


def _with_share_of(spec: SourceSpec, saved: SavedSource) -> SourceSpec:
    """Gives a source the weight or the repetitions that it had."""
    text = saved.identity.weight
    if saved.identity.exact_share:
        share = json.loads(saved.identity.exact_share)
    elif text == spec.share_text:
        return spec
    else:
        share = _share_in(text, spec.name)
    if "repetitions" in share:
        return spec._replace(weight=None, repetitions=Fraction(share["repetitions"]))
    weight = parse_weight(dict(share["weight"]), "the state's weight", share.get("linear", False))
    return spec._replace(weight=weight, repetitions=None)


def _share_in(text: str, name: str) -> dict[str, object]:
    """Reads a share from its wording, which has only six digits."""
    try:
        if text.endswith(" repetitions"):
            return {"repetitions": str(Fraction(text.removesuffix(" repetitions")))}
        return {"weight": [[0, float(text.removeprefix("weight "))]]}
    except ValueError:
        raise ConfigError(f"It gave {name!r} the {text}, which this config does not.") from None

"""The `configs` in the front matter of a data set's README, which say how `datasets` reads it."""

import re

from ..base import ConfigError, Json, suggest
from ..config import FileOptions, SourceSpec, yaml_files

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
# These options change the records. We read a card only if it gives them a value that we read by.
_SUPPORTED_VALUES: dict[str, tuple[Json, ...]] = {
    "sample_by": ("line",),
    "keep_linebreaks": (False,),
    "filters": (None, []),
    "header": ("infer", 0),
    "names": (None,),
    "column_names": (None,),
    "skiprows": (None, 0),
    "skipfooter": (0,),
    "nrows": (None,),
    "comment": (None,),
    "quotechar": ('"',),
    "escapechar": (None,),
    "doublequote": (True,),
    "skipinitialspace": (False,),
    "lineterminator": (None, "\n"),
    "dialect": (None, "excel"),
    "encoding": (None, "utf-8", "utf8", "utf-8-sig", "ascii"),
}


def configs_of(readme: bytes) -> dict[str, Json]:
    """Returns the card's configs by name. A card that lists none has an empty one."""
    front = _FRONT_MATTER.match(readme.decode("utf-8-sig", errors="replace"))
    card: Json = {}
    if front:
        card = yaml_files.parse(front.group(1), "README.md", unique=False) or {}
    entries = card.get("configs") or [{}]
    return {str(entry.get("config_name", "default")): entry for entry in entries}


def chosen_config(spec: SourceSpec, configs: dict[str, Json]) -> Json:
    """Returns the config that `hf_name` names, or else the only or the default one."""
    name = spec.hf_name
    if not name and len(configs) == 1:
        [name] = configs
    if not name:
        name = next((name for name, entry in configs.items() if entry.get("default")), "default")
    if name not in configs:
        raise ConfigError(
            f"hf_name={spec.hf_name!r}, but {spec.paths[0]} has {list(configs)}."
            f"{suggest(name, configs)}"
        )
    return configs[name]


def file_options_of(config: Json, spec: SourceSpec) -> FileOptions:
    """Returns how a config's files are written. Refuses options that we would not follow."""
    for option, supported in _SUPPORTED_VALUES.items():
        if option not in config:
            continue
        value = config[option]
        if isinstance(value, str):
            value = value.lower()
        if value not in supported:
            raise ConfigError(
                f"The card of {spec.paths[0]} sets {option}, which is not supported. "
                "Convert it to Parquet."
            )
    options = FileOptions(
        delimiter=config.get("delimiter") or config.get("sep"),
        quoting=config.get("quoting"),
        field=config.get("field"),
    )
    overruled = dict.fromkeys(spec.file_options.given())
    return options._replace(**overruled).checked(f"The card of {spec.paths[0]}")

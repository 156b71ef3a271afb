"""Checks that all the readers see the same files, tokenizer and excluded values."""

from collections.abc import Sequence

from ..base import ConfigError, Json
from ..config import SourceSpec
from ..sources import Source, SourceIdentity
from ..storage import Storage
from .transport import Transport


def describe_source(source: Source, storage: Storage, transport: Transport) -> Json:
    """Returns what one reader tells the others about a source."""
    probe = ""
    if len(transport.readers) > 1:
        probe = source.listing.probe(storage)
    return {
        "identity": source.identity,
        "probe": probe,
        "excluded": [int(values.hashes.sum()) for values in source.excluded],
    }


def agreed_identities(
    transport: Transport, specs: Sequence[SourceSpec], descriptions: list[Json]
) -> list[SourceIdentity]:
    """Returns the first reader's identity of each source, and raises if another reader differs.

    `descriptions` has an entry for each host. A reader's has a description under "sources" for
    each source.
    """
    first, *others = transport.readers
    ours = descriptions[first]["sources"]
    for reader in others:
        hosts = f"Hosts {transport.processes[first]} and {transport.processes[reader]}"
        theirs = descriptions[reader]["sources"]
        for spec, one, other in zip(specs, ours, theirs, strict=True):
            _compare(hosts, spec, one, other)
    return [SourceIdentity(*each["identity"]) for each in ours]


def _compare(hosts: str, spec: SourceSpec, one: Json, other: Json) -> None:
    for index, exclusion in enumerate(spec.exclusions):
        if one["excluded"][index] != other["excluded"][index]:
            raise ConfigError(
                f"{hosts} see different values in {exclusion.key}.values. Give every reader the "
                "same file."
            )
    probes_differ = one["probe"] and other["probe"] and one["probe"] != other["probe"]
    if probes_differ or _differ(
        SourceIdentity(*one["identity"]), SourceIdentity(*other["identity"])
    ):
        raise ConfigError(
            f"{hosts} see different files or tokenizers for {spec.key}. Give every reader the "
            "same ones."
        )


def _differ(one: SourceIdentity, other: SourceIdentity) -> bool:
    """One host may read from a store that gives checksums, and another from a copy on its disk."""
    if not one.checksums or not other.checksums:
        one = one._replace(checksums=other.checksums)
    if not one.sample or not other.sample:
        one = one._replace(sample=other.sample)
    return one != other

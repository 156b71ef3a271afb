"""Reads the config once, for everything that decides how records become rows."""

import functools
import json
import threading
from typing import Any

from input_pipeline import order
from input_pipeline.config.datasets import SourceSpec, load_object
from input_pipeline.config.keys import Config
from input_pipeline.errors import ConfigError, log
from input_pipeline.rows.assembly import RowRules, TokenStream
from input_pipeline.rows.chat import Chat
from input_pipeline.rows.chat_template import ChatTemplate, find_templates
from input_pipeline.rows.conversation import Conversations, Formatter
from input_pipeline.rows.fast_tokenizer import with_fast_backend
from input_pipeline.rows.replies import Replies
from input_pipeline.rows.tasks import Column, Preferences, Pretraining, Task
from input_pipeline.rows.tokenizer_files import TokenizerFiles, find_tokenizer
from input_pipeline.rows.tokenizers import HuggingFace, Tokenizer, load_reference
from input_pipeline.sources.formats import READERS
from input_pipeline.sources.listing import Listing
from input_pipeline.sources.storage import Storage


def prompt_length(config: Config) -> int:
    """The width of DPO's prompt columns; 0 for the other tasks."""
    if not config.use_dpo:
        return 0
    given = config.dpo.get("max_prompt_length")
    length = config.max_target_length // 2 if given is None else given
    if not isinstance(length, int) or not 0 < length < config.max_target_length:
        raise ConfigError(f"dpo.max_prompt_length={given!r} must be above 0 and below max_target_length.")
    return length


def row_width(config: Config) -> int:
    """The tokens in a row. A DPO row holds the prompt and both responses."""
    return 2 * config.max_target_length - prompt_length(config) if config.use_dpo else config.max_target_length


def tokenizes(spec: SourceSpec, listing: Listing) -> bool:
    return spec.tokenize and not READERS[listing.format].ids_only


def row_rules(config: Config, spec: SourceSpec, listing: Listing) -> RowRules:
    length, truncate, stream = row_width(config), config.use_truncation, None
    packing = (
        "none" if not config.packing else "concatenate" if config.grain_packing_type == "concat_then_split" else "whole"
    )
    if READERS[listing.format].ids_only and listing.manifest is None:
        flat, divisor = listing.format == "npy", config.packing_max_segments_per_sample
        if flat and not config.packing:
            raise ConfigError(f"packing=false needs documents, but {spec.key} is a flat stream of tokens. Remove it.")
        if config.packing:
            packing = "none" if flat else "concatenate"
            shortest = length // divisor if divisor > 0 else 0
            stream = TokenStream(
                not flat, config.mmap_eod_id, config.reset_attention_mask, config.eod_mask_loss, shortest
            )
        elif config.eod_mask_loss:
            stream = TokenStream(True, config.mmap_eod_id, False, True, 0)
    if packing == "concatenate" and not tokenizes(spec, listing) and listing.manifest is None:
        truncate = False  # as in MaxText
    most = config.max_segments_per_seq if config.max_segments_per_seq > 0 else length
    return RowRules(
        length, "pairs" if config.use_dpo else packing, truncate, most, config.mask_document_boundaries, stream
    )


class Recipe:
    """Loads the tokenizer when a source first needs it, and makes each source's task."""

    def __init__(self, config: Config, storage: Storage) -> None:
        self.config, self._storage, self._lock = config, storage, threading.RLock()
        self.revision = ""  # of a tokenizer on the Hub, once the hosts have agreed on one

    def pin(self, revision: str) -> None:
        """Later tasks use this revision of the tokenizer."""
        with self._lock:
            if revision and self.loaded_revision() not in ("", revision):
                for name in ("files", "reference", "tokenizer", "template_texts", "_chat_parts"):
                    vars(self).pop(name, None)
            self.revision = revision or self.revision

    def loaded_revision(self) -> str:
        return self.files.revision if "files" in vars(self) else ""

    @functools.cached_property
    def files(self) -> TokenizerFiles:
        return find_tokenizer(self.config, self._storage, self.revision)

    @functools.cached_property
    def reference(self) -> Tokenizer:
        tokenizer = load_reference(self.files)
        for name, id in (("bos", tokenizer.bos), ("eos", tokenizer.eos)):
            if id is None and getattr(self.config, f"add_{name}") and not self.config.use_sft:
                log.warning("add_%s=true, but %s has no such token, so none is added.", name, self.files.path)
        return tokenizer

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        auto = self.config.tokenizer_backend == "auto"
        return with_fast_backend(self.reference, self.files) if auto else self.reference

    @functools.cached_property
    def template_texts(self) -> tuple[str, dict[str, str]]:
        if self.files.kind != "huggingface":
            raise ConfigError("use_sft=true needs tokenizer_type=huggingface, which knows a template's special tokens.")
        return find_templates(self.config, self.files, self._storage)

    @functools.cached_property
    def _chat_parts(self) -> tuple[dict[str, ChatTemplate], dict[str, Replies]]:
        (name, texts), reference = self.template_texts, self.reference
        assert isinstance(reference, HuggingFace)
        templates = {
            key: ChatTemplate(text, name, reference.settings, key == "tool_use") for key, text in texts.items()
        }
        if not self.config.sft_train_on_completion_only:
            return templates, {}
        return templates, {key: Replies(each, reference.stops(), reference.specials) for key, each in templates.items()}

    def fingerprint(self, spec: SourceSpec, listing: Listing) -> str:
        """Of the tokenizer and template that a source goes through. Refuses data prepared with another tokenizer."""
        if listing.manifest and listing.manifest["tokenizer"]:
            self._check_prepared(spec, listing.manifest)
        if not tokenizes(spec, listing):
            return ""
        tokenizer, templates = self.reference, self.template_texts[1].values() if self.config.use_sft else [""]
        return order.fingerprint(self.files.fingerprint, tokenizer.bos, tokenizer.eos, *templates)

    def _check_prepared(self, spec: SourceSpec, manifest: dict[str, Any]) -> None:
        if self.config.tokenizer_path and manifest["tokenizer"] != self.files.fingerprint:
            raise ConfigError(
                f"{spec.key} was prepared with the tokenizer {manifest.get('tokenizer_name')!r}, but "
                f"tokenizer_path={self.files.path!r} is another. Prepare the data again, or use that tokenizer."
            )
        for key in ("add_bos", "add_eos"):
            if manifest.get(key) != getattr(self.config, key):
                raise ConfigError(
                    f"{spec.key} was prepared with {key}={manifest.get(key)}. Set that, or prepare again."
                )

    def task(self, spec: SourceSpec, listing: Listing) -> Task:
        config, format = self.config, READERS[listing.format]
        if format.ids_only and (config.use_sft or config.use_dpo):
            raise ConfigError(f"{spec.key} holds bare tokens, which use_sft and use_dpo cannot use. Give the records.")
        with self._lock:
            tokenizer = self.tokenizer if tokenizes(spec, listing) else None
            if config.use_sft:
                if tokenizer is None:
                    raise ConfigError(
                        f"use_sft=true renders conversations as text, so it needs {spec.tokenize_key}=true."
                    )
                return Chat(Conversations(spec, self.formatter(), format.adds_nulls), tokenizer, *self._chat_parts)
        bos, eos = (tokenizer.bos, tokenizer.eos) if tokenizer else (None, None)
        column = Column(spec, tokenizer, bos if config.add_bos else None, eos if config.add_eos else None)
        if config.use_dpo:
            return Preferences(spec, column, config.max_target_length, prompt_length(config))
        return Pretraining(spec, column)

    def formatter(self) -> Formatter | None:
        if not self.config.formatting_func_path:
            return None
        arguments = dict(self.config.formatting_func_kwargs)
        if path := arguments.pop("template_path", None):
            try:
                arguments["template_config"] = json.loads(self._storage.read_if_there(path) or b"")
            except ValueError:
                raise ConfigError(f"formatting_func_kwargs.template_path={path!r} is missing or not JSON.") from None
        return functools.partial(load_object(self.config.formatting_func_path, "formatting_func_path"), **arguments)

"""From a config's entries to stacks that are ready to run, refusing what can't work."""

import os
import re
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from actlab.config.entries import Entry
from actlab.config.keys import StackKeys
from actlab.config.model import Config
from actlab.errors import ActlabError, located
from actlab.network.activations import Activation
from actlab.network.blocks import parse_block
from actlab.network.callables import from_callable
from actlab.network.formulas import parse_activation
from actlab.network.initializers import asks_for_tuning, is_initializer
from actlab.network.settings import Settings
from actlab.network.stack import Inputs, Stack
from actlab.wording import plural

if TYPE_CHECKING:
    from actlab.data.datasets import Dataset

MAX_LAYERS = 20_000_000  # over all of a config's stacks
_IN_A_BLOCK = {"norm": "layer_norm(h)", "dropout": "dropout(h, 0.1)", "residual": "h + act(linear(h))"}


def build_activation(entry: Entry, keys: StackKeys) -> Activation:
    if not isinstance(entry.activation, str):
        return from_callable(entry.activation, entry.derivative)
    if entry.activation.isidentifier() and is_initializer(name := entry.activation):
        raise ActlabError(f"{name} is an initialiser. Join it to an activation with a colon, as in relu:{name}.")
    activation = parse_activation(entry.activation, keys.params)
    for name in set(keys.params or ()) & set(activation.arguments):
        if activation.builtin and not re.search(rf"\b{name}\b", entry.activation):
            raise ActlabError(
                f"params: {name} doesn't reach {entry.activation}. Write {activation.builtin.name}({name}={name})."
            )
    return activation


def is_tuned(keys: StackKeys) -> bool:
    with located("init"):
        return asks_for_tuning(keys.init)


def _settings(keys: StackKeys, widths: tuple[int, ...]) -> Settings:
    """A formula that gives every layer the same number becomes that number."""
    shared = {each.name: getattr(keys, each.name) for each in fields(Settings)}
    shared.update(init=StackKeys.init if is_tuned(keys) else keys.init, params=keys.params or {})
    settings = Settings(**shared)
    varying = {"layer"} if len(set(widths)) == 1 else {"layer", "width"}
    constant = [key for key, names in settings.formulas.items() if key != "init" and names.isdisjoint(varying)]
    if not constant:
        return settings
    first = settings.at(0, len(widths), widths[0])
    return replace(settings, **{key: getattr(first, key) for key in constant})


def _check_keys_apply(keys: StackKeys, trains: bool) -> None:
    for key, spelling in _IN_A_BLOCK.items() if keys.block else ():
        if getattr(keys, key) != getattr(StackKeys, key):
            raise ActlabError(f"{key}: it has no effect beside `block`. Write it in the block, as in {spelling}.")
    if keys.tokens > 1 and trains:
        raise ActlabError(f"tokens: training takes rows of data, so it needs tokens: 1, found {keys.tokens}")
    if keys.tokens > 1 and keys.data:
        raise ActlabError(f"tokens: only drawn inputs can have {keys.tokens} tokens, and this stack has `data`")


@dataclass
class Builder:
    """Builds a config's stacks, reading each data file once."""

    config: Config
    datasets: dict[tuple[Any, ...], "Dataset"] = field(default_factory=dict)  # by the path, then how it is read
    _scaled: dict[tuple[Any, ...], Inputs] = field(default_factory=dict)

    def dataset(self, keys: StackKeys) -> "Dataset":
        from actlab.data.datasets import load_dataset

        assert keys.data
        if (address := (keys.data, *keys.reading.values())) not in self.datasets:
            with located(f"data: {os.path.basename(keys.data)}"):
                self.datasets[address] = load_dataset(keys.data, labelled=self.config.train is not None, **keys.reading)
        return self.datasets[address]

    def _inputs(self, keys: StackKeys, first_width: int) -> Inputs:
        batch = self.config.run.batch
        if keys.data is None:
            for key, value in {**keys.reading, "train": self.config.train}.items():
                if value is not None:
                    raise ActlabError(f"{key}: there is no `data`")
            if keys.input_corr * (batch - 1) < -1:
                raise ActlabError(f"input_corr: {batch} inputs can't all be correlated under {-1 / (batch - 1):.3g}")
            return Inputs(keys.input_features or first_width, keys.input_corr, keys.input_mean, keys.input_std)
        features = self.dataset(keys).features
        if keys.input_corr:
            raise ActlabError("input_corr: only drawn inputs have one to set, and this stack has `data`")
        if keys.input_features not in (None, features.shape[1]):
            raise ActlabError(f"input_features: found {keys.input_features}, but the data has {features.shape[1]}")
        if batch > len(features):
            raise ActlabError(f"batch: found {batch}, but the data has only {plural(len(features), 'row')}")
        if (address := (self.dataset(keys), keys.scaling)) not in self._scaled:
            from actlab.data.datasets import scale

            self._scaled[address] = Inputs(features.shape[1], rows=scale(features, features, keys.scaling))
        plain = self._scaled[address]
        shifted = (keys.input_mean, keys.input_std) != (plain.mean, plain.std)
        return replace(plain, mean=keys.input_mean, std=keys.input_std) if shifted else plain

    def stack(self, entry: Entry) -> Stack:
        """The entry's stack. One that is yet to be tuned gets the default initialiser."""
        keys = self.config.keys_of(entry)
        activation = build_activation(entry, keys)
        _check_keys_apply(keys, self.config.train is not None)
        widths = keys.width if isinstance(keys.width, tuple) else (keys.width,) * keys.depth
        if keys.norm == "layer" and min(widths) < 2:
            raise ActlabError("norm: layer norm needs a width of at least 2, found 1")
        block = parse_block(keys.block) if keys.block else None
        stack = Stack(entry.label, activation, widths, self._inputs(keys, widths[0]), _settings(keys, widths), block)
        if stack.has_batch_norm:  # this compiles the layers, so a bad one is refused here
            self._check_batches("block" if block else "norm", stack.tokens)
        return stack

    def _check_batches(self, key: str, tokens: int) -> None:
        if self.config.run.batch * tokens < 2:
            raise ActlabError(f"{key}: batch norm needs a batch of at least 2, found batch: 1")
        if self.config.train and self.config.train.batch_size < 2:
            raise ActlabError(f"{key}: batch norm needs a batch_size of at least 2, found 1")

    def stacks(self) -> list[Stack]:
        config, stacks, layers = self.config, [], 0
        with located(config.origin):
            for index, entry in enumerate(config.entries):
                if (keys := config.keys_of(entry)).data:
                    self.dataset(keys)  # a fault in the file is named as the file's, whichever stack reads it first
                with located(f"sweep: {entry.label}" if config.of_points else f"activations[{index}]"):
                    stacks.append(self.stack(entry))
                if (layers := layers + stacks[-1].depth) > MAX_LAYERS:
                    raise ActlabError(f"the stacks have over {MAX_LAYERS:,} layers between them, the limit")
        return stacks

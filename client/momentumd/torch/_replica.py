"""One trainer's copy of a parameter group, held in a module's own tensors."""

import glob
from collections.abc import Iterable, Mapping
from typing import Any

import torch

import momentumd as md
from momentumd._adapting import step_or_rejoin
from momentumd.torch._arrays import to_array, to_tensor
from momentumd_protos.rules import Rule


def pattern_for(name: str) -> str:
    """The pattern that matches this name alone."""
    return glob.escape(name)


def names_in(model: torch.nn.Module, parameters: Iterable[torch.Tensor]) -> list[str]:
    """The model's name for each parameter. A tied one goes by its first."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    try:
        return [names[parameter] for parameter in parameters]
    except KeyError as error:
        shape = tuple(error.args[0].shape)
        raise md.InvalidArgument(f"a parameter of shape {shape} is not part of the model", "UNKNOWN_TENSOR") from None


def _is_float(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _as_float(tensor: torch.Tensor) -> torch.Tensor:
    """Rules need floats, so counters and masks are stored as float32."""
    return tensor if _is_float(tensor) else tensor.float()


class Replica:
    """The named parameters of a model and its persistent buffers, which start from the cluster's values."""

    def __init__(
        self,
        client: md.Client,
        name: str,
        model: torch.nn.Module,
        parameter_names: Iterable[str],
        rules: Mapping[str, Rule],
        **options: Any,
    ) -> None:
        persistent = model.state_dict(keep_vars=True)
        self._model = model
        self._parameters = {each: model.get_parameter(each) for each in parameter_names}
        self._buffer_names = [each for each, _ in model.named_buffers() if each in persistent]
        # An outer step overshoots, which could make a variance negative.
        rules = {pattern_for(each): md.Average() for each in self._buffer_names} | dict(rules)
        initial = {each: to_array(_as_float(tensor)) for each, tensor in self._tensors().items()}
        self.group = client.parameters(name, initial, rules=rules, **options)
        self._staging = self.group.buffers()
        self._sent = {each: to_tensor(array) for each, array in self._staging.grads.items()}
        self._received = {each: to_tensor(array) for each, array in self._staging.values.items()}
        self._received_is_whole = False
        self.pull()

    def pull(self) -> None:
        self._received_is_whole = False
        self.group.pull(out=self._staging.values)
        self._load()

    @torch.no_grad()
    def send_gradients(self, gradients: Mapping[str, torch.Tensor | None], **options: Any) -> None:
        """Steps with these gradients, of which None is zero, and with the change in the buffers."""
        for name, gradient in gradients.items():
            if gradient is None:
                self._sent[name].zero_()
            else:
                self._sent[name].copy_(gradient.to_dense())
        self._stage_changes(self._buffer_names)
        self._step([*gradients, *self._buffer_names], options)

    @torch.no_grad()
    def send_changes(self, **options: Any) -> None:
        """Steps with `received − local` as every tensor's gradient."""
        names = [*self._parameters, *self._buffer_names]
        self._stage_changes(names)
        self._step(names, options)

    def _tensors(self) -> dict[str, torch.Tensor]:
        # Buffers are looked up each time, because a module may replace one in its forward pass.
        return self._parameters | {name: self._model.get_buffer(name) for name in self._buffer_names}

    def _stage_changes(self, names: Iterable[str]) -> None:
        tensors = self._tensors()
        for name in names:
            if not self._received_is_whole:
                raise md.FailedPrecondition(
                    f"the last exchange with {self.group.name!r} failed midway; call pull() to go on", "PULL_NEEDED"
                )
            received = self._received[name]
            local = tensors[name].to(received)
            torch.sub(received, local, out=self._sent[name])
            if name not in self._parameters:  # A mask may hold infinities, whose difference is NaN.
                self._sent[name].masked_fill_(local == received, 0)

    def _step(self, names: list[str], options: Mapping[str, Any]) -> None:
        staged = self._staging.grads
        gradients = staged if len(names) == len(staged) else {name: staged[name] for name in names}
        try:
            step_or_rejoin(self.group, gradients, out=self._staging.values, **options)
        except md.InvalidArgument:  # Refused before any value came back.
            raise
        except BaseException:
            self._received_is_whole = False
            raise
        self._load()

    @torch.no_grad()
    def _load(self) -> None:
        self._received_is_whole = True
        for name, tensor in self._tensors().items():
            received = self._received[name]
            if _is_float(tensor):
                tensor.copy_(received)
            else:  # An integer that has not changed keeps the digits that float32 lacks.
                received = received.to(tensor.device)
                tensor.copy_(torch.where(tensor.float() == received, tensor, received.round().to(tensor.dtype)))

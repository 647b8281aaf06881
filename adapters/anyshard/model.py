"""`ShardedModel`: a thin front that delegates."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import gc
import inspect
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Callable, TypeVar

import torch
from torch import nn

from anyshard.checkpoint import filling, loading, saving, statedict, weight_stream
from anyshard.checkpoint.assigning import copy_in_place_of_assigning, refuse_other_dtypes
from anyshard.config import ShardConfig
from anyshard.dropin.interop import pretrained
from anyshard.dropin.interop.guards import guard_other_libraries
from anyshard.errors import ShardingError
from anyshard.front import Front
from anyshard.local import view as local_view
from anyshard.plan.build import note_owned
from anyshard.plan.cost import in_place_of_root, kept_units
from anyshard.plan.layout import Plan
from anyshard.ranks.signals import SIGNALS
from anyshard.runtime.forward import Runtime
from anyshard.runtime.install import Installed
from anyshard.sizes import parse_bytes
from anyshard.state import build, copies
from anyshard.state.deferred import on_the_host
from anyshard.state.dtensors import without_dtensors
from anyshard.state.earlier_aliases import keep_earlier_aliases
from anyshard.state.global_parameter import make_global
from anyshard.state.inner import take_in, without_inner_models
from anyshard.state.packed import attach_payloads
from anyshard.state.parking import Parking
from anyshard.state.sharded import ShardedState, parameters_of, sharded_states_in
from anyshard.tensors.bypasses import make_copies_plain
from anyshard.training import clipping, ema, norms, optimizers, recompute, stepping
from anyshard.training.loading_state import split_state_on_loading
from anyshard.training.on_owners import step_on_owners
from anyshard.training.on_shards import step_on_shards
from anyshard.training.scaler import GradScaler

_Optimizer = TypeVar("_Optimizer")
_OPTIONS = vars(ShardConfig())
_UNSET: Any = ...  # then `config` decides, or the default


class ShardedModel(Front):
    """Shards `module` in place, and behaves like it. Build it on every rank.

    Its parameters, their gradients and an optimizer's state keep their plain shape and meaning, while each rank stores
    only its range. So code that is right under DDP is right here. Any other attribute of the module passes through.

    Args:
        module: The plain model. Rank 0's weights and buffers are broadcast.
        config: A `ShardConfig`, or a dict of the options below. Keywords override it.
        backend: "auto" (FSDP2 from torch 2.6, FSDP1 before), "fairscale", "fsdp1", "fsdp2", "ddp", or a plug-in.
        units: The submodules that are gathered and freed together: classes, class names, globs of module names, a
            function or an FSDP1 policy. By default the repeated blocks.
        min_params: The fewest elements that a unit may have. Alone, it chooses units by size.
        strategy: "full"; "grad_op" keeps weights from forward to backward; "hybrid" shards within groups; "none".
        shard_size: For "hybrid", the ranks that share one copy. By default those of a host.
        param_dtype: The dtype to compute in, such as "bf16". Weights are stored as they are.
        reduce_dtype: The dtype in which gradients are averaged, by default fp32.
        buffer_dtype: The dtype to cast float buffers to.
        cast_inputs: Where float inputs are cast to `param_dtype`: "root", "units", "all" or "none".
        frozen: Whether to "shard" or "replicate" the parameters that do not train.
        exclude: Names or globs of parameters or modules that stay whole on each rank.
        ignore: The same for what each rank owns, such as its experts. It is neither broadcast nor averaged.
        roots: Children that are gathered and reduced alone, as steps that call backward themselves need.
        methods: Methods that run as a forward does, gathered by unit and with cast inputs, such as "backbone.features".
        find_unused_parameters: Let the ranks run different units.
        activation_checkpointing: None, "full", or "selective", which keeps matrix products and attention.
        compile: True or a dict of `torch.compile` options. Each unit is compiled alone.
        init: Fills a module from the meta device: a checkpoint's path, a function for each submodule, or a method.
        offload: Keep weights, gradients and optimizer state on the CPU.
        prefetch: When backward gathers the next unit: "pre" (before this one's gradients), "post" or None.
        limit_all_gathers: Where a GPU gets freed memory back late, wait rather than gather far ahead. On by default.
        reshard_root: Free the root's weights between forward and backward too.
        device: This rank's device. It is inferred.
        process_group: The ranks that train this model on different batches, by default all.
        mesh: The same as one axis of a device mesh, such as `mesh["dp"]`. A model with `DTensor`s needs one of the two.
        timeout: The seconds that our own calls wait for a missing rank, by default 540.
        backend_options: Keywords for the backend's own wrapper.
        parameters: "global", or "local" for scripts written for flat shards: `parameters()` gives this rank's pieces.
        memory_budget: A rank's room for weights, gradients and optimizer state, such as "20GiB". What sharding leaves
            of it keeps units gathered, which saves communication.
        broadcast_buffers: As under DDP, each forward starts from rank 0's buffers. On by default.
        trust_mesh: Says that `mesh` is right, where the first backward cannot tell experts from tensor parallelism.
    """

    _sharded: ShardedState
    _runtime: Runtime
    _installed: Installed

    def __init__(
        self,
        module: nn.Module,
        config: ShardConfig | Mapping[str, Any] | None = None,
        *,
        backend: str = _UNSET,
        units: Any = _UNSET,
        min_params: int | None = _UNSET,
        strategy: str = _UNSET,
        shard_size: int | None = _UNSET,
        param_dtype: torch.dtype | str | None = _UNSET,
        reduce_dtype: torch.dtype | str | None = _UNSET,
        buffer_dtype: torch.dtype | str | None = _UNSET,
        cast_inputs: str = _UNSET,
        frozen: str = _UNSET,
        exclude: Collection[str] | None = _UNSET,
        ignore: Collection[str] | None = _UNSET,
        roots: Collection[str] | None = _UNSET,
        methods: Collection[str] | None = _UNSET,
        find_unused_parameters: bool = _UNSET,
        activation_checkpointing: str | None = _UNSET,
        compile: bool | Mapping[str, Any] = _UNSET,
        init: str | os.PathLike[str] | Callable[[nn.Module], object] | None = _UNSET,
        offload: bool = _UNSET,
        prefetch: str | None = _UNSET,
        limit_all_gathers: bool = _UNSET,
        reshard_root: bool = _UNSET,
        device: torch.device | str | int | None = _UNSET,
        process_group: Any = _UNSET,
        mesh: Any = _UNSET,
        timeout: float = _UNSET,
        backend_options: Mapping[str, Any] | None = _UNSET,
        parameters: str = _UNSET,
        memory_budget: str | int | None = _UNSET,
        broadcast_buffers: bool = _UNSET,
        trust_mesh: bool = _UNSET,
        **options: Any,  # so that a misspelled one is refused on every rank, with the close matches
    ) -> None:
        options.update({name: value for name, value in locals().items() if name in _OPTIONS and value is not _UNSET})
        super().__init__()
        if not isinstance(config, (ShardConfig, Mapping, type(None))):
            raise ShardingError(f"config={config!r} is not a ShardConfig. Pass options by name, as in backend='fsdp2'.")
        given = vars(config) if isinstance(config, ShardConfig) else config or {}
        options = {**given, **options}
        with _without_full_collections():
            with without_inner_models(module) as inner:
                _note_owned(module, options)
                with without_dtensors(module), on_the_host(module) as meant_for:
                    if options.get("device") is None:
                        options["device"] = meant_for
                    fill = self._shard(module, options, inner, is_short_of_memory=meant_for is not None)
            take_in(self._sharded, inner)
            for each in self._sharded.inner:  # or every layer's experts would stay gathered until backward
                each.front._runtime.kept_units = kept_units(each.plan, each.config, is_inner=True)
            if self._sharded.has_own:
                norms.span_the_ranks(self._sharded)
            fill.after_wrapping(self._sharded)

    def _shard(
        self, module: nn.Module, options: Mapping[str, Any], inner: Mapping[str, ShardedState], is_short_of_memory: bool
    ) -> filling.Filling:
        if isinstance(module, nn.Module):
            make_copies_plain(module)
        guard_other_libraries()
        stepping.watch_optimizers()
        norms.take_over_clipping()
        split_state_on_loading()
        prepared = build.prepare(module, options, is_short_of_memory, inner)
        shows_pieces = prepared.config.exposes_shards
        if shows_pieces:
            local_view.refuse_hooks(prepared)
        fill = filling.plan_filling(prepared)
        sharded = build.shard(prepared)
        fill.after_sharding(sharded)
        build.cast_buffers(sharded)
        if shows_pieces:
            sharded.view = local_view.LocalView(sharded, lambda name, bound: installed.as_method(name, bound))
        copy_in_place_of_assigning(sharded.root)
        leaves = make_global(sharded)
        attach_payloads(sharded)
        keep_earlier_aliases(sharded, leaves)
        del leaves
        runtime = Runtime(sharded)
        installed = Installed(runtime, functools.partial(recompute.transform, sharded.config))
        vars(self).update(_sharded=sharded, _runtime=runtime, _installed=installed)
        sharded.front, sharded.parking = self, Parking(sharded)
        self._stand_in_front_of(module)
        if type(self).forward is ShardedModel.forward:  # trainers choose their batches' fields by its signature
            vars(self)["forward"] = installed.call_root
        return fill

    @property
    def module(self) -> nn.Module:
        """The wrapped module. Its parameters are the same objects as ours."""
        return self._sharded.root

    @property
    def backend(self) -> str:
        return self._sharded.plan.backend

    @property
    def plan(self) -> Plan:
        """The units, and what each rank holds of them. It prints as a table."""
        return self._sharded.plan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._installed.call_root(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (self._forward_hooks or self._forward_pre_hooks) and self._sharded.config.exposes_shards:
            return self._installed.as_wrappers_call(super().__call__)(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def optimizer(
        self,
        cls: Callable[..., _Optimizer],
        groups: Iterable[Any] | None = None,
        *,
        per_tensor: bool = False,
        elementwise: bool = False,
        **options: Any,
    ) -> _Optimizer:
        """The fastest correct optimizer of that class. `groups` is what torch takes, and may name parameters.

        `elementwise` declares that an element's update needs only that element, its gradient, its state and its
        group's settings. The optimizer then gets this rank's plain shards, as a native kernel needs.
        `per_tensor` declares the same of each tensor, which then runs on one rank only, as torch's Muon does anyway.
        """
        if per_tensor and (elementwise or self._sharded.config.exposes_shards):
            raise ShardingError("per_tensor=True needs whole tensors. Drop elementwise, or parameters='local'.")
        optimizer = optimizers.build_optimizer(self._sharded, cls, groups, options)
        if (per_tensor or elementwise) and not self._sharded.config.exposes_shards:
            stepping.declare(optimizer, step_on_owners if per_tensor else step_on_shards)
        return optimizer  # type: ignore[no-any-return]

    def adopt(self, optimizer: _Optimizer) -> _Optimizer:
        """Rebind an optimizer that was built before wrapping, with its groups and state."""
        return optimizers.adopt(self._sharded, optimizer)  # type: ignore[no-any-return]

    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2.0) -> torch.Tensor:
        """Clip by the norm over all ranks, and return that norm."""
        return clipping.clip_grad_norm(self._sharded, float(max_norm), float(norm_type))

    @contextlib.contextmanager
    def no_sync(self, sharded: bool = False) -> Iterator[None]:
        """A backward in this block adds to whole local gradients. The next one outside reduces them.

        With `sharded`, it reduces them within each shard group, and only the mean over the groups waits.
        """
        syncs, stays = self._is_syncing, self._runtime.collectives.stays_within
        self._is_syncing = syncs and sharded
        self._stay_within(sharded)
        try:
            yield
        finally:
            self._is_syncing = syncs
            self._stay_within(stays)

    def _stay_within(self, stays: bool) -> None:
        self._runtime.collectives.stays_within = stays

    @property
    def _is_syncing(self) -> bool:
        return self._runtime.backward.syncs

    @_is_syncing.setter
    def _is_syncing(self, syncs: bool) -> None:
        for sharded in self._sharded.family():
            sharded.front._sync_own(syncs)

    def _sync_own(self, syncs: bool) -> None:
        """Not for the models within."""
        self._runtime.backward.syncs = syncs

    @property
    def _backward_passes(self) -> int:
        return self._runtime.backward.passes

    def _find_unused_parameters(self) -> None:
        """Turns that option on."""
        self._runtime.collectives.order.vote_always()

    def _reclaim_forward(self) -> None:
        """If the module has been given another forward, that too runs with the root unit gathered."""
        self._installed.reclaim_forward()

    def _keep_gathered(self, modules: Collection[nn.Module], keeps_last: bool = False) -> None:
        """The units whose weights stay from forward to backward, in place of those that the strategy names."""
        kept = {self._installed.unit_of(module).name for module in modules}
        self._runtime.kept_units = kept | (in_place_of_root(self.plan, self._sharded.config) if keeps_last else set())

    def _as_forward(self, module: nn.Module, method: Callable[..., Any]) -> Callable[..., Any]:
        """Another method of that module, with the unit gathered as for its forward."""
        return self._installed.as_forward(module, method)

    def grad_scaler(self, **options: Any) -> GradScaler:
        """An fp16 loss scaler on which all ranks agree. It takes the options of torch's."""
        return GradScaler(self._sharded.topology, **options)

    def update_ema(self, source: nn.Module, decay: float) -> None:
        """`self = decay * self + (1 - decay) * source`, for parameters and float buffers. Other buffers are copied."""
        self._sharded.refuse_while_summoned("update_ema()")
        ema.update_ema(self._sharded, source, decay)

    @contextlib.contextmanager
    def gathered(self, writeback: bool = False) -> Iterator[None]:
        """Every rank sees whole weights, and can run the model alone. `writeback` keeps rank 0's edits.

        They are copies. After the block they neither follow the model nor change it.
        """
        with contextlib.ExitStack() as stack:
            for sharded in self._sharded.family():
                stack.enter_context(sharded.summon("gathered()", writeback)).open_all()
            yield

    def reshard(self) -> None:
        """Free every gathered weight. A backward that needs them gathers again."""
        for sharded in self._sharded.family():
            sharded.scheduler.reshard_all()

    def state_dict(self, *args: Any, rank0_only: bool = False, **kwargs: Any) -> Any:
        """The plain model's state dict. With `rank0_only` the other ranks get {}.

        Its values stay sharded, and one rank may ask alone. With local parameters they are copies on the CPU, and all
        ranks must ask.
        """
        return statedict.state_dict(self._sharded, rank0_only, *args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any] | None, strict: bool = _UNSET, assign: bool = False) -> Any:
        """Call it on all ranks, with the plain model's state dict on each, or on rank 0 alone.

        It is strict by default, unless the module overrides this method in another way.
        The values are copied, also with `assign`, which therefore needs the model's dtypes.
        """
        if assign:
            with self._sharded.topology.roll_call.sharing_errors("load_state_dict()"):
                refuse_other_dtypes(parameters_of(self.module), state_dict or {})
        options = {} if strict is _UNSET else {"strict": strict}
        return statedict.load_state_dict(self._sharded, state_dict, **options)

    def save(
        self,
        path: str | os.PathLike[str],
        optimizer: Any = None,
        extra: Any = None,
        blocking: bool = True,
        *,
        trained_only: bool = False,
    ) -> concurrent.futures.Future[None] | None:
        """Write a checkpoint folder, at a path or a URL, whole or not at all. `optimizer` may be a dict of them.

        With `blocking=False` it returns a future once the state is copied. `trained_only` leaves out frozen weights.
        """
        if self._sharded.summoned is not None and self._sharded.summoned.writes_back:
            self._sharded.refuse_while_summoned("save()")
        return saving.save(self._sharded, path, optimizer, extra, blocking, trained_only)

    def load(self, path: str | os.PathLike[str], optimizer: Any = None) -> Any:
        """Load a checkpoint from any backend, rank count or torch version, and return its `extra`."""
        self._sharded.refuse_while_summoned("load()")
        with SIGNALS:
            return loading.load(self._sharded, path, optimizer)

    def stream_weights(
        self, dtype: torch.dtype | str | None = None, bucket: str | int = "512MiB"
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Each name of the state dict with its whole tensor, a tied one once, as vLLM's `load_weights` wants.

        Every rank iterates to the end. One all-gather brings about `bucket` bytes. `dtype` casts plain float tensors.
        """
        limit = bucket if isinstance(bucket, int) else parse_bytes(bucket)
        if limit is None or limit <= 0:
            raise ShardingError(f"bucket={bucket!r} is no size. Give a number with its unit, such as '512MiB'.")
        return weight_stream.stream_weights(self._sharded, ShardConfig(param_dtype=dtype).param_dtype, limit)

    def apply(self, fn: Callable[[nn.Module], None]) -> ShardedModel:
        """As on the plain model: `fn` sees whole weights."""
        with self._sharded.view.editing("apply()"):
            self.module.apply(fn)
        return self

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `torch.compile(model)`, in place. Each unit is compiled alone."""
        if not hasattr(nn.Module, "compile"):
            raise ShardingError(f"torch {torch.__version__} cannot compile in place. Pass compile=True when you wrap.")
        super().compile(*args, **kwargs)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> ShardedModel:
        """`to`, `cuda`, `half` and the like. The shards can move to the host and back, and keep their dtype."""
        self._sharded.parking.apply(fn)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy, or a pickle, has a plain module in place of the runtime. Local parameters refuse."""
        return copies.ModelCopy, (self.module,)

    def extra_repr(self) -> str:
        return f"{type(self.module).__name__} on {self.backend}"

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name == "save_pretrained":  # run on every rank, it would write the same files at once
            return functools.partial(pretrained.save_pretrained, self._sharded)
        if name in pretrained.MERGING and hasattr(self.module, "peft_config"):
            return functools.partial(pretrained.merge, self._sharded, value)
        is_method = inspect.ismethod(value) and isinstance(value.__self__, nn.Module)
        return self._sharded.view.method(name, value) if is_method else value

    def _belongs_behind(self, name: str, value: object) -> bool:
        return name not in vars(self) and not hasattr(type(self), name)


def _note_owned(module: nn.Module, options: Mapping[str, Any]) -> None:
    """Before anything touches the parameters. A mistake is raised later, on every rank."""
    if isinstance(module, nn.Module) and not sharded_states_in(module):
        with contextlib.suppress(ShardingError):
            note_owned(module, ShardConfig(ignore=options.get("ignore")))


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Wrapping makes many objects that stay, which Python would search for cycles again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def shard(module: nn.Module, config: ShardConfig | Mapping[str, Any] | None = None, **options: Any) -> ShardedModel:
    """The same as `ShardedModel(...)`."""
    return ShardedModel(module, config, **options)

"""The compiled form of a transform."""

import copy
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from preprocessors import codecs, files, timing
from preprocessors.errors import SKIP_HINT, BadRow, BadRowError
from preprocessors.frontends import lower
from preprocessors.images import Encoded, Pixels
from preprocessors.ops.base import Form, Kind
from preprocessors.ops.convert import NOT_FITTED
from preprocessors.ops.registered import check_signature
from preprocessors.ops.rng import row_keys
from preprocessors.ops.steps import Step
from preprocessors.pipeline import split
from preprocessors.pipeline.arguments import (
    as_labels,
    check_is_batch,
    check_one_each,
    name_row,
)
from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.pipeline.backends.compiler import check_compiler
from preprocessors.pipeline.backends.on_cpu import OnCpu
from preprocessors.pipeline.backends.threads import Threads
from preprocessors.pipeline.execution import Backend, Execution
from preprocessors.pipeline.explain import explain
from preprocessors.pipeline.options import Options
from preprocessors.pipeline.planning.draws import Draws
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.probing import probe
from preprocessors.pipeline.results import Result
from preprocessors.pipeline.rows import stored_layout
from preprocessors.pipeline.rows.collation import collate, take, unwrapped
from preprocessors.pipeline.rows.groups import Group
from preprocessors.pipeline.rows.samples import FILES, NO_IMAGE, gather
from preprocessors.pipeline.seeds import RowCounter, draw_seed
from preprocessors.pipeline.tracking import side_inputs
from preprocessors.pipeline.tracking.hooks import Hook
from preprocessors.pipeline.tracking.inverse import as_results, restore
from preprocessors.pipeline.tracking.side_inputs import SideInputs
from preprocessors.pipeline.tracking.tracker import RowState
from preprocessors.pipeline.views import executions_of, start_views
from preprocessors.targets import Declaration, Schema, undeclared
from preprocessors.targets.base import CANVASED
from preprocessors.targets.nesting import is_sample

logger = logging.getLogger("tvprep")

_NO_INPUTS = SideInputs()
_counting = threading.Lock()


class Pipeline:
    """A compiled transform that takes a batch and draws for each row. It needs no Ray.

    Args:
        transform: Any callable on one image, or a dict of them for several views.
        batch_transform: Runs after `transform`. User code in it receives one NCHW tensor.
        targets: Declares the columns that follow the image, such as `{"mask": Mask()}`.
        hook: `hook(step, targets)` is called for each row after each step, and may change the targets.
        seed: Fixes the draws. By default it comes from torch's generator.
        device: "cpu", or a CUDA device.
        decoder: "gpu" decodes JPEGs with nvJPEG, whose pixels differ a little.
        mode: What files are decoded to: "RGB", "L" or "RGBA".
        layout: "HWC" or "CHW", for arrays whose shape does not tell.
        threads: By default `torch.get_num_threads()`.
        memory_format: Of the result, such as `torch.channels_last`.
        exif: False ignores EXIF rotation. True confirms that targets were drawn on the upright image.
        draft: Decode large JPEGs at a reduced scale, which is not exact.
        max_pixels: A larger file is a bad row.
        filesystem: One of pyarrow's or fsspec's, which holds the paths.
        on_error: "skip" leaves bad rows out, logs them and counts them in `skipped`.
        callable_layout: "CHW" or "HWC": what a function that opens the transform receives of an HWC array.

    Notes:
        The transform is read again on each call, so edits take effect. A step with `is_active = False` is left out.
        User code runs on the calling thread, one row at a time, and draws from the program's generators.

        Files, and PIL images with a palette or in CMYK, are converted to `mode`, as are grey images among colour ones.
        Other PIL images, arrays and tensors keep their channels. An array's channel axis is whichever end has length 1
        to 4. If both fit, or neither, `ToTensor` or `ToImage` in the transform means HWC.

        Here, in `TorchVisionPreprocessor` and in `predict`, `filesystem="web"` makes a dead or refusing host a bad row.

        A `callable_layout` of None, the default of `TorchVisionPreprocessor`, gives HWC and raises unless the function
        converts it.
    """

    _planned: tuple[Any, Plan] = (), Plan(())  # with the steps that it was made from
    _kernels = True
    first_steps: tuple[Step, ...] = ()  # a host's own, which go before the transform
    source_steps: Callable[[Any], tuple[Step, ...]] | None = None  # gives those that a dataset leaves to this pipeline

    def __init__(
        self,
        transform: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None,
        *,
        batch_transform: Callable[..., Any] | None = None,
        targets: Mapping[str, Declaration] | None = None,
        hook: Hook | None = None,
        seed: int | None = None,
        device: str | torch.device = "cpu",
        decoder: str = "cpu",
        mode: str | None = "RGB",
        layout: str | None = None,
        threads: int | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
        exif: bool | None = None,
        draft: bool = False,
        max_pixels: int = codecs.Decoding.max_pixels,
        filesystem: files.FileSystem = None,
        on_error: str = "raise",
        callable_layout: str | None = "CHW",
    ) -> None:
        self.options = Options(
            mode=mode,
            exif=exif,
            draft=draft,
            max_pixels=max_pixels,
            filesystem=files.root_of(filesystem),
            layout=layout,
            callable_layout=callable_layout,
            on_error=on_error,
            device=device,
            decoder=decoder,
            memory_format=memory_format,
            threads=threads,
        )
        if not isinstance(seed, int | np.integer | None):
            raise TypeError(f"seed must be an integer or None, not {seed!r}.")
        if hook is not None:
            check_signature(hook, "step", "targets")
        self.transform, self.batch_transform, self.hook, self.seed = transform, batch_transform, hook, seed
        self.targets, self.staying = undeclared.moving(targets), undeclared.staying(targets)
        self.skipped = 0
        self.rows = RowCounter()
        self.plan()
        self._backend  # noqa: B018  (raises now if there is no such device)

    def __call__(
        self,
        samples: Any,
        ids: Any = None,
        epoch: int = 0,
        *,
        labels: Any = None,
        return_params: bool = False,
        params: Sequence[Any] | None = None,
    ) -> Any:
        """Transform a batch into one NCHW tensor, or a list where sizes differ.

        Args:
            samples: Paths, bytes, PIL images, arrays or tensors; or dicts or tuples with targets, which keep their
                structure.
            ids, epoch: With the seed, these decide each row's draws. By default rows are counted.
            labels: Are returned too, without those of skipped rows.
            return_params: Also return each row's draws.
            params: Replay such draws.

        Notes:
            `samples` may also be one array that holds the whole batch. In a structure, the image is the value under
            "image", or else the first that looks like one.

            A row's draws are plain values, and later versions read their JSON:
            `{"size": [375, 500], "steps": [{"step": "RandomResizedCrop.CropArea", "params": {"top": 9, ...}}, ...]}`.
            A step is named by its class and its place among steps of that class, so the transform without its colour
            steps can replay the geometry. User code's own draws cannot be recorded.
        """
        check_is_batch(samples)
        samples = samples if isinstance(samples, torch.Tensor | np.ndarray) else list(samples)
        check_one_each("id", ids, samples)
        check_one_each("params dict", params, samples)
        read, plan = None, self.plan()
        if isinstance(samples, list) and (self.targets or any(map(is_sample, samples))):
            samples, read = side_inputs.reading_samples(samples, self.targets, plan, self.staying)

        def name(row: int) -> str:
            return name_row(f"Sample {row}" if ids is None else f"Row {ids[row]}", samples[row])

        seed = self.seed
        if seed is None:  # forked workers may have generators that are alike
            seed = draw_seed() ^ self.rows.start() if plan.draws else 0
        keys = row_keys(seed, epoch, "image", self.count_rows(len(samples)) if ids is None else ids)
        inputs = SideInputs(read, return_params, params, whole=True)
        result = self.run(samples, keys, name, plan, labels=labels, inputs=inputs)
        self.note_skipped(self.check(result.bad, name))
        images = {name: unwrapped(view) for name, view in result.images.items()} if plan.views else result.images
        results = unwrapped(images) if labels is None else (unwrapped(images), result.labels)
        return (results, result.params) if return_params else results

    def inverse(
        self,
        predictions: Any,
        params: Sequence[Any],
        *,
        targets: Mapping[str, Declaration] | None = None,
        fill: float | None = None,
        name: Callable[[int], str] = "Sample {}".format,
    ) -> list[Any]:
        """Take predictions back to the coordinates of their source images.

        Args:
            predictions: For each row, a tv_tensor or a structure of them, at any resolution.
            params: The recorded draws, or their JSON.
            targets: Declares the plain arrays in dicts.
            fill: For pixels that the model never saw.
            name: `name(position)` describes a row in errors.

        Notes:
            A heat map is a `tv_tensors.Image` or a bare array of floats, and is resampled bilinearly. Any other bare
            array is a mask. `targets` are by default the pipeline's own.

            After a Loader's padding, a prediction covers the padded image, unless it has the image's own size and the
            padded size is no multiple of that. Coordinates that are declared `normalized=True` cover the image without
            its padding, as DETR's do.

            It raises for `ElasticTransform`, steps that make several pictures, and user code that is no `operation`.
        """
        if isinstance(predictions, (Mapping, *CANVASED)) or isinstance(params, Mapping | str):
            raise TypeError("inverse takes a batch. Pass lists: pipe.inverse([prediction], [params]).")
        check_one_each("params dict", params, predictions)
        if self.plan().views:
            raise ValueError("Each view has an inverse of its own. Use a Pipeline of that view's transform.")
        execution, _ = self._execution(self.plan(), np.zeros(len(params), np.int64), name)
        return restore(execution, predictions, params, targets or as_results(self.targets, self.plan()), fill)

    def explain(self, sample: Any = None) -> str:
        """Say what is fused, what runs as written, and what could replace that.

        Args:
            sample: A decoded image like yours, if they are not files.

        Notes:
            Each step that runs as written is called up to 40 times in a forked process, which leaves no trace in it or
            in any generator. Files that it writes are really written.
        """
        images: list[torch.Tensor] = []
        plan, form = self.plan(), Form(Kind.FILE, torch.uint8, self.decoding.channels)
        if is_sample(sample):
            (sample,), _ = side_inputs.reading_samples([sample], self.targets, plan, self.staying)
        if sample is not None and not isinstance(sample, FILES):
            groups, bad = gather([sample], self.decoding, self.options.layout, plan.conversion is not None)
            if bad:
                raise BadRowError(f"The sample: {bad[0].cause}")
            form, images = groups[0].form or form, [groups[0].images[0].cpu()]
        lines = [explain(plan, form, self.options.on_gpu, self._kinds())]
        if findings := probe(plan, form, images):
            lines.append(f"Time as written, on one core, for {'the sample' if images else 'a photo of 500×375'}:")
        return "\n     ".join(["\n".join(lines), *map(str, findings)])

    @property
    def decoding(self) -> codecs.Decoding:
        return self.options.decoding

    @property
    def result_device(self) -> torch.device:
        """`device` with its index, or the CPU where Triton's interpreter stands in for it."""
        return self._backend.device

    def plan(self) -> Plan:
        """The plan for the transform as it is now."""
        last = lower(self.batch_transform, batched=True)
        first = self.first_steps + (self.source_steps(self.transform) if self.source_steps else ())
        steps: Any
        if isinstance(self.transform, Mapping):
            steps = {name: first + lower(view) + last for name, view in self.transform.items()}
        else:
            steps = first + lower(self.transform) + last
        lowered, plan = self._planned
        if steps != lowered:
            plan = Plan.of_views(steps) if isinstance(steps, dict) else Plan(steps)
            side_inputs.check_targets(plan, self._kinds())
            self._planned = steps, plan
        return plan

    def replace(self, **changes: Any) -> "Pipeline":
        """A copy with other attributes or options. It has the same transform object, and its own memory and threads."""
        other = copy.copy(self)
        attributes = {name: changes.pop(name) for name in changes.keys() & vars(self).keys()}
        vars(other).update(attributes, options=dataclasses.replace(self.options, **changes), skipped=0)
        other.rows = copy.copy(self.rows)
        other.plan()
        return other

    def as_reference(self) -> "Pipeline":
        """A copy that gives the same draws to torchvision's functions instead of the kernels. It takes no files."""
        other = self.replace(threads=1)
        other._kernels = False
        return other

    def use_pool(self, pool: BufferPool) -> None:
        """Take batch memory from `pool`, for a caller that holds more than two batches at a time."""
        self._cpu.pool = pool

    def use_current_device(self) -> None:
        """Have a "cuda" without an index mean the GPU that is current now, on this thread."""
        vars(self).pop("_backend", None)
        self._backend  # noqa: B018

    def count_rows(self, count: int) -> np.ndarray:
        """Ids for rows that have none. Without a seed, it is torch's generator alone that tells calls apart."""
        return self.rows.start() + np.arange(count) if self.seed is None else self.rows.take(count)

    def keys(self, ids: Any, epoch: int, column: str = "image", repeats: np.ndarray | None = None) -> np.ndarray:
        return row_keys(draw_seed() if self.seed is None else self.seed, epoch, column, ids, repeats)

    def user_code(self, plan: Plan, batched: bool = True) -> list[tuple[str, Any]]:
        """The steps that run as written, and the hook, by name. Without `batched`, only those for single rows."""
        calls = [(step.name, step.transform) for step in plan.calls if batched or not step.batched]
        return calls if self.hook is None else [*calls, ("hook", self.hook)]

    def runs_user_code(self, plan: Plan) -> bool:
        return bool(self.user_code(plan)) or plan.registered

    def run(self, *arguments: Any, **options: Any) -> Result:
        """The call that other interfaces make."""
        return self.begin(*arguments, **options)()

    def begin(
        self,
        samples: Any,
        keys: np.ndarray,
        name: Callable[[int], str],
        plan: Plan | None = None,
        among_colour: bool = False,
        labels: Any = None,
        inputs: SideInputs = _NO_INPUTS,
    ) -> Callable[[], Result]:
        """Run up to the first step on whole batches, and return the rest. `name` describes a position for an error."""
        execution, bad = self._execution(plan or self.plan(), keys, name)
        views, sources = self._open(execution, samples, among_colour, inputs)
        return self._started(execution, views, sources, bad, labels, inputs.whole)

    def prepare(self, samples: Any, keys: np.ndarray, name: Callable[[int], str]) -> split.Prepared:
        """The first half of `run`, on the CPU: decode, run user code on single rows, crop and shrink."""
        return self.first_half(samples, keys, name, self.plan())[0]

    def finish(self, crops: Sequence[Any], table: np.ndarray, name: Callable[[int], str]) -> Result:
        """The second half of `run`, for any rows that pipelines with the same transform prepared."""
        return self.second_half(crops, table, name, self.plan())()

    def first_half(
        self,
        samples: Any,
        keys: np.ndarray,
        name: Callable[[int], str],
        plan: Plan,
        among_colour: bool = False,
        inputs: SideInputs = _NO_INPUTS,
        keeps_files: bool = False,
    ) -> tuple[split.Prepared, list[list[RowState]] | None]:
        """`prepare`, and each row's state in each view, where there are targets or parameters to record."""
        execution, bad = self._execution(plan, keys, name)
        views, sources = self._open(execution, samples, among_colour, inputs)
        crops, table, kept = split.first_half(execution, sources, keeps_files)
        tracked = [own.tracker.states for own in views.values() or [execution] if own.tracker]
        states = [[own[row] for own in tracked] for row in kept.tolist()] if tracked else None
        return split.Prepared(crops, table, kept, bad), states

    def second_half(
        self,
        crops: Sequence[Any],
        table: np.ndarray,
        name: Callable[[int], str],
        plan: Plan,
        labels: Any = None,
        states: Sequence[Sequence[RowState]] | None = None,
    ) -> Callable[[], Result]:
        """As `begin`, for rows from `first_half`."""
        table = np.asarray(table, np.int64).reshape(-1, split.COLUMNS)
        execution, bad = self._execution(split.plan_left(plan, table), table[:, split.KEY].copy(), name)
        views = executions_of(execution)
        if states is not None:
            for number, own in enumerate(views.values() or [execution]):
                side_inputs.attach(own, {row: each[number] for row, each in enumerate(states)}, self.hook)
        return self._started(execution, views, split.reassemble(execution, crops, table), bad, labels)

    def check(self, bad: list[BadRow], name: Callable[[int], str]) -> list[str]:
        """Raise for the first bad row, unless they are to be skipped. Then name each, with its cause."""
        causes = [f"{name(row.position)}: {row.cause}" for row in bad]
        if causes and not self.options.skips:
            raise BadRowError(f"{causes[0]} {SKIP_HINT}")
        return causes

    def note_skipped(self, causes: list[str]) -> None:
        for cause in causes:
            with _counting:
                self.skipped += 1
            logger.warning("Skipped (%d so far). %s", self.skipped, cause)

    def _execution(self, plan: Plan, keys: np.ndarray, name: Callable[[int], str]) -> tuple[Execution, list[BadRow]]:
        """With the list in which it collects the rows that it skips."""
        if plan.unfitted:
            raise ValueError(NOT_FITTED)
        bad: list[BadRow] = []

        def report(rows: list[BadRow]) -> None:
            self.check(rows, name)
            known = {row.position for row in bad}  # several views may refuse one row
            bad.extend(row for row in rows if row.position not in known)

        machinery = self._cpu, self._backend, self.decoding, self.options.channels_last
        return Execution(plan, Draws(keys), *machinery, name, report, kernels=self._kernels), bad

    def _open(
        self, execution: Execution, samples: Any, among_colour: bool, inputs: SideInputs
    ) -> tuple[dict[str, Execution], list[Group]]:
        """The execution of each view, if there are several, and the sources."""
        sources = self._sources(execution, samples, among_colour, inputs)
        # A dataset's own transform leaves the other values as they are, and its target_transform sees to them.
        has_own_steps = self.first_steps or self.transform is not None or self.batch_transform is not None
        if inputs.undeclared and has_own_steps and execution.plan.moves:
            side_inputs.check_undeclared(inputs, sources, self.decoding)
        views = executions_of(execution)
        for view, own in (views or {"": execution}).items():
            sources = self._track(own, sources, inputs.in_view(view) if views else inputs)
        return views, sources

    def _sources(self, execution: Execution, samples: Any, among_colour: bool, inputs: SideInputs) -> list[Group]:
        plan = execution.plan
        if isinstance(samples, Encoded | Pixels):
            return [Group.of(samples, np.arange(len(samples)), self.decoding)] if len(samples) else []
        if inputs.read is None and stored_layout.applies(
            plan, samples, self.options.layout, self.options.callable_layout
        ):
            execution.report([BadRow(row, NO_IMAGE) for row, cell in enumerate(samples) if cell is None])
            execution.plan = plan.after_first_step
            return stored_layout.run_first(plan, samples, execution.name, self.options.callable_layout)
        with files.reading_from(self.options.filesystem):
            groups, unread = gather(
                samples, self.decoding, self.options.layout, plan.conversion is not None, among_colour
            )
        execution.report(unread)
        return groups

    def _track(self, execution: Execution, sources: list[Group], inputs: SideInputs) -> list[Group]:
        """Have `execution` take `inputs` along, if there are any. Returns the sources whose targets can be read."""
        if not (inputs.read or inputs.record or inputs.replay is not None or self.hook):
            return sources
        with timing.stage(timing.TARGETS), files.reading_from(self.options.filesystem):
            states, bad = side_inputs.begin(inputs, sources, self.decoding, self.options.exif)
        side_inputs.attach(execution, states, self.hook)
        return execution.dropping(sources, bad)

    def _kinds(self) -> list[type]:
        return list(Schema(self.targets, None).kinds.values()) if self.targets else []

    def _started(
        self,
        execution: Execution,
        views: dict[str, Execution],
        sources: list[Group],
        bad: list[BadRow],
        labels: Any,
        whole: bool = False,
    ) -> Callable[[], Result]:
        mixes = execution.plan.mixes
        if labels is not None:
            labels = as_labels(labels, len(execution.draws.keys))
            execution.labels = mixes.probabilities(labels) if mixes else labels  # also where a choice skips it
        elif mixes:
            raise ValueError("MixUp and CutMix need labels. Pass them: images, labels = pipe(samples, labels=labels).")
        rest = start_views(execution, views, sources) if views else execution.begin(sources)
        return lambda: self._result(execution, views, rest(), bad, whole)

    def _result(
        self,
        execution: Execution,
        views: dict[str, Execution],
        made: tuple[np.ndarray, Any],
        bad: list[BadRow],
        whole: bool,
    ) -> Result:
        kept, images = made
        result = Result(images, kept, bad, None if execution.labels is None else take(execution.labels, kept))
        result = side_inputs.completed(result, views or execution, whole)
        if whole and any(own.tracker and own.tracker.has_samples for own in (execution, *views.values())):
            return result
        device, images = self.result_device, result.images
        stack = functools.partial(collate, device=device, memory=self._cpu.pool.take_for_results)
        collated = {name: stack(images[name]) for name in views} if views else stack(images)
        return result._replace(images=collated)

    @functools.cached_property
    def _cpu(self) -> OnCpu:
        return OnCpu(self.decoding, Threads(self.options.threads or torch.get_num_threads()), BufferPool())

    @functools.cached_property
    def _backend(self) -> Backend:
        if not self.options.on_gpu:
            return self._cpu
        from preprocessors.pipeline.backends.on_gpu import OnGpu  # loads Triton

        backend = OnGpu(torch.device(self.options.device), self._cpu, self.options.decoder)
        if backend.device.type == "cuda":
            check_compiler()
        return backend

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Options.__dataclass_fields__:
            raise AttributeError(f"A Pipeline's options are fixed. Make another with {name}={value!r}.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_planned", "_cpu", "_backend")}

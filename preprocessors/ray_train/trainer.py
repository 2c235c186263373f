"""The trainer, on the driver."""

import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any

import ray
import ray.train.torch
from ray import cloudpickle
from ray.data import Dataset, Preprocessor
from ray.train import Checkpoint, DataConfig, Result

from preprocessors.pipeline.seeds import draw_seed
from preprocessors.ray_data import checkpoints, internals
from preprocessors.ray_data.chains import needs_fitting
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor
from preprocessors.ray_data.randomness import suspect_in
from preprocessors.ray_data.streams import passes
from preprocessors.ray_data.streams.facts import Facts, class_lists
from preprocessors.ray_train import origins, recipe, routes
from preprocessors.ray_train.cpus import leaving_cpus
from preprocessors.ray_train.feeds import LOADER_OPTIONS
from preprocessors.ray_train.fused import FusedFeed
from preprocessors.ray_train.recipe import TRAIN, Recipe
from preprocessors.ray_train.splits import ExactSplits, in_order, shuffled
from preprocessors.ray_train.streamed import StreamedFeed
from preprocessors.ray_train.worker import WorkerSetup


class TorchTrainer(ray.train.torch.TorchTrainer):
    """Ray's `TorchTrainer`, which also preprocesses its datasets.

    Args:
        preprocessor: A preprocessor or `Chain`, or a dict of them by dataset name.
        datasets: Ray Datasets, or any other sources.
        shuffle_dataset: False leaves "train" in order on the Ray Data route.
        decode_in_tasks: Have Ray Data's tasks decode and crop, so that CPU nodes help.
        loader_options: For each worker's `Loader`, such as `threads`, `cache_dir` or `shuffle_buffer`.
        train_loop_per_worker, options: As for Ray's class.

    Notes:
        It needs Ray Train V2. Members that are not fitted yet are fitted on "train", in place. A function among
        `datasets` is called once, on the driver. The preprocessor's `device`, `num_gpus`, `compute` and `batch_size` do
        not apply. A "train" without an image preprocessor gets `random_shuffle`, which holds all of it in the object
        store.

        `loader_options` may have `threads`, `processes`, `prefetch_bytes` and `index_bytes`; on the fused route also
        `shuffle`, `window`, `cache_dir`, `cache_bytes` and `resident`; and on the other `shuffle_buffer`.

        A shard has Ray's `iter_torch_batches` and `iter_batches`, and `classes`, `epoch`, `set_epoch` and `stats`. It
        prefetches and shuffles by itself, so it ignores `prefetch_batches` and, in "train", `local_shuffle_*`. A
        `collate_fn` receives the transformed batch on the CPU. A pass lasts as long as its iterator is held, so a loop
        that takes batches with `next` should call `set_epoch` before each pass.

        A `Chain` is cut at its first `TorchVisionPreprocessor`, and later members run on the worker's batches. So do
        earlier ones on the fused route; where that would change the result, the dataset takes the other.

        On the Ray Data route, fewer than `world_size` rows sit each epoch out. A checkpoint grows by up to 9 bytes for
        each row of the epoch so far, and the rest of a resumed epoch may come in another order. Where the workers would
        hold every CPU that Ray Data's tasks could use, they reserve none.
    """

    # Ray's class sets these, but type checkers see its earlier version.
    train_loop_per_worker: Callable[..., Any]
    train_loop_config: dict[str, Any] | None
    data_config: DataConfig
    scaling_config: Any

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        preprocessor: Preprocessor | Mapping[str, Preprocessor] | None = None,
        datasets: Mapping[str, Any] | None = None,
        shuffle_dataset: bool = True,
        decode_in_tasks: bool = False,
        loader_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not ray.train.torch.TorchTrainer.__module__.startswith("ray.train.v2"):
            raise RuntimeError(
                "TorchTrainer needs Ray Train V2, which RAY_TRAIN_V2_ENABLED=0 turns off. "
                "Unset that variable before Ray is imported."
            )
        self.preprocessor, self._options, self._decode_in_tasks = preprocessor, options, decode_in_tasks
        self._shuffle_dataset, self._loader_options = shuffle_dataset, dict(loader_options or {})
        if unknown := [name for name in self._loader_options if name not in LOADER_OPTIONS]:
            raise ValueError(f"loader_options cannot set {unknown[0]!r}. Choose among {list(LOADER_OPTIONS)}.")
        datasets = dict(datasets or {})
        self._by_name = {} if preprocessor is None else _by_name(preprocessor, list(datasets))
        if preprocessor is not None:
            recipes = {name: Recipe.of(self._by_name.get(name)) for name in datasets}
            cache = {name: value for name, value in self._loader_options.items() if name.startswith("cache_")}
            datasets = {
                name: origins.as_dataset(name, value, recipes[name], **cache) for name, value in datasets.items()
            }
            origins.check_classes(datasets)
        super().__init__(train_loop_per_worker, datasets=datasets, **options)

    def fit(self) -> Result:
        handler = signal.getsignal(signal.SIGINT)
        try:
            return self._fit()
        finally:  # Ray leaves its own in place, and a later Ctrl-C would then end the program with status 0
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, handler)

    def _fit(self) -> Result:
        if self.preprocessor is None:
            if self.datasets and ray.is_initialized() and "CPU" not in (self.scaling_config.resources_per_worker or {}):
                self.scaling_config = leaving_cpus(self.scaling_config)
            return super().fit()
        feeds, streamed = self._plan()
        setup = WorkerSetup(feeds, cloudpickle.dumps(self._by_name))
        own_splits = routes.has_own_splits(self.data_config)
        options: dict[str, Any] = self._options | {
            "train_loop_config": self.train_loop_config,
            "run_config": self.run_config,
            "datasets": streamed,
            "dataset_config": self.data_config if own_splits else ExactSplits(self.data_config, equal=TRAIN),
            "scaling_config": leaving_cpus(self.scaling_config) if streamed else self.scaling_config,
        }
        return ray.train.torch.TorchTrainer(setup.around(self.train_loop_per_worker), **options).fit()

    @staticmethod
    def preprocessors_in(checkpoint: Checkpoint | Result) -> dict[str, Preprocessor]:
        """The fitted preprocessors in a `checkpoint`, by dataset name.

        Notes:
            They are pickled, so read only checkpoints that you trust.
        """
        return checkpoints.preprocessors_in(checkpoint)

    def _plan(self) -> tuple[dict[str, FusedFeed | StreamedFeed], dict[str, Dataset]]:
        """What the workers need to know, and the Datasets that Ray is to run."""
        datasets: dict[str, Any] = self.datasets
        for name in sorted(self._by_name, key=lambda name: name != TRAIN):  # first, for the steps that others share
            if needs_fitting(self._by_name[name]):
                recipe.fit(self._by_name[name], datasets[TRAIN])
        feeds: dict[str, FusedFeed | StreamedFeed] = {}
        streamed = {}
        for name, dataset in datasets.items():
            steps = Recipe.of(self._by_name.get(name))
            if steps.images is not None:
                steps = Recipe(steps.before, steps.images.for_dataset(dataset), list(map(_seeded, steps.after)))
            route = routes.choose(dataset, steps, self.data_config, self._decode_in_tasks)
            route.announce(name)
            shuffles = name == TRAIN and self._shuffle_dataset
            if steps.images is None:
                dataset = shuffled(in_order(dataset), draw_seed()) if shuffles else dataset
                streamed[name] = _through(steps.before, dataset)
                continue
            if name in getattr(self.data_config, "dataset_checkpoint_configs", ()):
                raise ValueError(
                    f"Ray's dataset checkpoints would count rows of {name!r} that are not finished yet. Leave it out "
                    "of dataset_checkpoint_configs: every checkpoint has the position anyway."
                )
            split = routes.has_own_splits(self.data_config) or internals.is_split(self.data_config, name)
            common = name, steps, draw_seed(), split, self._loader_options
            if route.origin is not None:
                steps.images.start(dataset)
                feeds[name] = FusedFeed(*common, route.origin)
                continue
            if name == TRAIN and routes.has_own_splits(self.data_config) and not internals.ordering(dataset).unites:
                dataset = in_order(dataset)  # so that its shares are the same after a restart
            if shuffles and not self._loader_options.get("shuffle_buffer") and passes.needs_full_shuffle(dataset):
                dataset = passes.fully_shuffled(dataset, draw_seed())
            dataset = _through(steps.before, dataset) if steps.before else steps.images.without_stale_targets(dataset)
            facts = Facts.of(dataset)._replace(classes=next(iter(class_lists(datasets[name])), None))
            feeds[name] = feed = StreamedFeed(*common, facts, shuffles, self._decode_in_tasks)
            streamed[name] = feed.with_tasks(dataset)
        return feeds, streamed


def _through(members: list[Preprocessor], dataset: Dataset) -> Dataset:
    for member in members:
        dataset = member.transform(dataset)
    return dataset


def _seeded(member: Preprocessor) -> Preprocessor:
    return member.with_a_seed() if isinstance(member, TorchVisionPreprocessor) else member


def _by_name(preprocessor: Any, names: list[str]) -> dict[str, Preprocessor]:
    by_name = dict(preprocessor) if isinstance(preprocessor, Mapping) else dict.fromkeys(names, preprocessor)
    if not names:
        raise ValueError("There is a preprocessor, but nothing to apply it to. Pass datasets={'train': ...}.")
    for name, value in by_name.items():
        if name not in names:
            raise ValueError(f"preprocessor names the dataset {name!r}, but datasets has only {names}.")
        if not isinstance(value, Preprocessor):
            raise TypeError(
                f"The preprocessor for {name!r} is a {type(value).__name__}, not a Ray Preprocessor. "
                "Wrap a transform: TorchVisionPreprocessor(['image'], transform)."
            )
        if needs_fitting(value) and TRAIN not in names:
            raise ValueError(f"The preprocessor for {name!r} is fitted on 'train', and there is none. Fit it first.")
    others = [name for name in names if name != TRAIN]
    if others and not isinstance(preprocessor, Mapping) and (suspect := suspect_in(preprocessor)):
        form = ", ".join(f"{name!r}: {'augmenting' if name == TRAIN else 'plain'}" for name in names)
        raise ValueError(
            f"{suspect}, so this preprocessor could augment {others[0]!r} too. "
            f"Give each dataset its own: preprocessor={{{form}}}."
        )
    return by_name

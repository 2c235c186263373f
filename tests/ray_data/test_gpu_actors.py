"""`device="cuda"`: on a real GPU if there is one, and otherwise on a logical one, under Triton's interpreter."""

import json
import os
import time

import numpy as np
import pyarrow as pa
import pytest
import ray
import torch
from ray.core.generated import autoscaler_pb2
from ray.data import ActorPoolStrategy
from ray.data.preprocessors import Chain, LabelEncoder, StandardScaler
from ray.experimental import internal_kv
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline, TorchVisionPreprocessor, predict, read_image_folder
from preprocessors.ray_data import internals
from tensor_extension import to_arrow, to_numpy
from tests.pictures import STD, class_folder, distinct, encoded, evaluation, noise, train
from tests.ray_data import halves
from tests.ray_data.support import column, copies

LEVEL = 1.01 / 255 / min(STD)
pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FILES = [encoded(noise(20 + i, 30, seed=i)) for i in range(5)]


def in_two_halves(table, transform, decoder="cpu", **options):
    """The result of both halves in this process, with the rows reversed between them, and that of the CPU."""
    preprocessor = TorchVisionPreprocessor(["image"], transform, seed=3, **options)
    table = table.append_column("row_id", [np.arange(len(table))])
    sent = halves.send(preprocessor, table, 2, decoder)
    expected = preprocessor.transform_batch(table)
    result = halves.receive(preprocessor, sent.take(np.arange(len(sent))[::-1]), device="cuda", decoder=decoder)
    return to_numpy(result["image"])[::-1], to_numpy(expected["image"])


@pytest.mark.parametrize(
    ("cells", "transform", "options"),
    [
        (FILES, train(), {}),
        (FILES, v2.Resize(8), {}),
        ([FILES[0], b"junk", None, FILES[1]], train(), {"on_error": "skip"}),
        (to_arrow([noise(9, 8)[..., :1], noise(7, 8)]), v2.CenterCrop(6), {}),
        (to_arrow(np.stack([noise(9, 8)] * 3).astype(np.float32)), v2.RandomCrop(6), {}),
        (FILES, v2.Compose([v2.ToImage(), lambda x: x / 255 if x.shape[1] % 2 else x, evaluation()]), {}),
        (FILES, v2.Compose([train(), lambda image: image.bfloat16(), v2.ToDtype(torch.float16)]), {}),
        (FILES, v2.Compose([v2.ToImage(), v2.FiveCrop(8), torch.stack]), {}),
        (FILES, train(), {"batch_transform": lambda batch: batch.flip(1)}),
    ],
)
def test_any_row_survives_the_way_to_an_actor(cells, transform, options):
    for result, expected in zip(*in_two_halves(pa.table({"image": cells}), transform, **options), strict=True):
        np.testing.assert_allclose(result, expected, atol=LEVEL if result.dtype.kind == "f" else 1, strict=True)


def test_files_travel_whole_to_the_gpus_decoder(tmp_path):
    pytest.importorskip("torchcodec")
    (tmp_path / "a.png").write_bytes(FILES[2])
    cells = [{"bytes": data, "path": str(tmp_path / "a.png")} for data in (FILES[0], None, b"junk", b"", FILES[1])]
    result, expected = in_two_halves(pa.table({"image": cells}), train(), "gpu", on_error="skip")
    assert len(result) == 3 and np.abs(result - expected).max() <= LEVEL
    with pytest.raises(BadRowError, match=r"Row 3, column 'image' \(.*a.png\)"):
        in_two_halves(pa.table({"image": [*cells[:2], cells[0], cells[2]]}), train(), "gpu")


def test_a_seed_draws_as_on_the_cpu_and_actors_that_share_a_gpu_leave_the_cpus_to_the_tasks(ray_cluster):
    def report(batch):
        held = ray.get_runtime_context().get_assigned_resources()
        assert held.get("CPU", 0) == 0 and held["GPU"] == 0.5 and batch.device.type == DEVICE
        return batch

    views = {"columns": ["image", "image"], "output_columns": ["a", "b"], "transform": train(), "seed": 1}
    pool = {"device": "cuda", "num_gpus": 0.5, "compute": ActorPoolStrategy(size=2), "batch_size": 3}
    on_cpu = TorchVisionPreprocessor(**views).transform(copies(3, 2)).materialize()
    on_gpu = TorchVisionPreprocessor(**views, **pool, batch_transform=report).transform(copies(3, 2)).materialize()
    assert on_gpu.schema() == on_cpu.schema()
    result, expected = (np.array([*column(ds, "a", "n"), *column(ds, "b", "n")]) for ds in (on_gpu, on_cpu))
    assert distinct(result) == 12 and np.abs(result - expected).max() <= LEVEL


def test_in_a_chain_a_dead_actor_loses_and_repeats_no_row(ray_cluster, tmp_path):
    calls = tmp_path / "calls"

    class DiesOnce(torch.nn.Linear):
        def forward(self, batch):
            with calls.open("a") as log:
                print(os.getpid(), file=log)
            if len(calls.read_text().split()) == 2:
                os._exit(1)
            return batch + self.bias

    module, folder = DiesOnce(1, 1), class_folder(tmp_path / "photos")
    (folder / "class1" / "0005.jpg").write_bytes(b"")
    ours = TorchVisionPreprocessor(
        ["image"], evaluation(), batch_transform=module, device="cuda", batch_size=2, on_error="skip"
    )
    chain = Chain(LabelEncoder("path"), ours, StandardScaler(["label"]))
    dataset, rows = read_image_folder(folder), [row for row in range(12) if row != 5]
    for member in (chain.preprocessors[0], chain.preprocessors[2]):
        member.fit(dataset)
    result = chain.transform(dataset).materialize()
    assert len(set(calls.read_text().split())) == 2 and ours.skipped == 1
    assert column(result, "row_id") == column(result, "path") == rows
    expected = Pipeline(evaluation(), on_error="skip")(sorted(folder.glob("*/*"))) + module.bias.item()
    np.testing.assert_allclose(column(result), expected, atol=LEVEL)


def test_predict_runs_the_model_in_the_actor_that_finishes_the_images(ray_cluster, tmp_path):
    class Means(torch.nn.Linear):
        def forward(self, batch):
            assert batch.device.type == self.bias.device.type == DEVICE and ray.get_gpu_ids()
            assert torch.is_inference_mode_enabled() and not self.training
            return batch.mean(dim=(2, 3))

    preprocessor = TorchVisionPreprocessor(["image"], evaluation())
    dataset = read_image_folder(class_folder(tmp_path, 6))
    result = predict(dataset, Means(1, 1), preprocessor=preprocessor, device="cuda").materialize()
    expected = Pipeline(evaluation())(sorted(tmp_path.glob("*/*"))).mean(dim=(2, 3))
    np.testing.assert_allclose(column(result, "prediction"), expected, atol=LEVEL)
    assert result.columns() == ["label", "path", "row_id", "prediction"]
    assert "ReadImageFolder->MapBatches(PrepareImages)" in result.stats()


@pytest.fixture
def no_gpu(ray_cluster, monkeypatch):
    nodes = [{**node, "Resources": {"CPU": 2}} for node in ray.nodes()]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    return nodes


def ask(**options):
    return TorchVisionPreprocessor(["image"], train(), device="cuda", **options).transform(copies(1))


def test_a_fixed_cluster_without_a_gpu_is_refused_at_once(no_gpu):
    with pytest.raises(RuntimeError, match=r"has no GPU, and no autoscaler.*device='cpu'"):
        ask()


def test_so_is_a_share_that_no_node_has(ray_cluster):
    with pytest.raises(RuntimeError, match="no node with 2 GPUs"):
        ask(num_gpus=2)


def test_a_fixed_cluster_with_node_groups_as_kuberays_is_refused(no_gpu):
    no_gpu[0]["Labels"] = {ray._raylet.RAY_NODE_GROUP_KEY: "head"}
    while b"active_nodes" not in (internal_kv._internal_kv_get("__autoscaling_status") or b""):  # Ray has just started.
        time.sleep(0.1)
    with pytest.raises(RuntimeError, match="has no GPU, and no autoscaler"):
        ask()


def test_node_groups_under_the_second_autoscaler_are_waited_for(no_gpu, caplog, monkeypatch):
    no_gpu[0]["Labels"] = {ray._raylet.RAY_NODE_GROUP_KEY: "head"}
    monkeypatch.setattr(internal_kv, "_internal_kv_get", lambda key: None)
    ask()
    assert "wait until its autoscaler" in caplog.text


@pytest.mark.parametrize(("node_type", "expected"), [("ray.head.default", True), (None, False)])
def test_the_first_autoscalers_report_tells_whether_it_adds_nodes(ray_cluster, monkeypatch, node_type, expected):
    from ray.autoscaler._private.autoscaler import AutoscalerSummary
    from ray.autoscaler._private.util import format_readonly_node_type

    summary = AutoscalerSummary({node_type or format_readonly_node_type("ab"): 1}, {}, [], {}, [])
    status = json.dumps({"autoscaler_report": {"active_nodes": summary.active_nodes}})
    monkeypatch.setattr(internal_kv, "_internal_kv_get", lambda key: status)
    assert internals.may_add_gpus() is expected


@pytest.mark.parametrize("gpus", [0, 4])
def test_published_node_types_decide(ray_cluster, gpus):
    config = autoscaler_pb2.ClusterConfig(node_group_configs=[{"resources": {"CPU": 8, "GPU": gpus}, "max_count": 2}])
    namespace, key = ray._raylet.GCS_AUTOSCALER_STATE_NAMESPACE, ray._raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY
    internal_kv._internal_kv_put(key, config.SerializeToString(), namespace=namespace)
    try:
        assert internals.may_add_gpus() is bool(gpus)
    finally:
        internal_kv._internal_kv_del(key, namespace=namespace)

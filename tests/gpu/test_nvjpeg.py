"""decoder="gpu". Under the interpreter torchcodec decodes on the CPU, which checks all but nvJPEG itself."""

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import BadRowError, Pipeline, codecs
from tests.gpu.support import assert_same, needs_cuda
from tests.pictures import encoded, noise

pytest.importorskip("torchcodec")

PICTURE = np.asarray(PIL.Image.fromarray(noise(3, 4)).resize((90, 70), PIL.Image.Resampling.BICUBIC))
TURNED = PIL.Image.Exif()
TURNED[0x0112] = 6
JPEG = encoded(PICTURE, "JPEG")
PLAIN = [JPEG, encoded(PICTURE, "JPEG", "L"), encoded(PICTURE, "JPEG", progressive=True, subsampling=0)]
OTHERS = [
    encoded(PICTURE),
    encoded(PICTURE, "JPEG", "CMYK"),
    encoded(PICTURE, "JPEG", exif=TURNED),
    encoded(PICTURE, "JPEG", keep_rgb=True),
    JPEG + b"tail",
]
CUT = JPEG[:-200]


def pipeline(**options):
    return Pipeline(v2.RandomCrop(20), device="cuda", decoder="gpu", seed=0, **options)


def on_cpu(files, **options):
    return Pipeline(v2.RandomCrop(20), seed=0, **options)(files)


@pytest.mark.parametrize(("mode", "taken"), [("RGB", [0, 1, 2]), ("L", [1]), ("RGBA", [])])
def test_which_files_nvjpeg_gets(mode, taken):
    pipe, files = pipeline(mode=mode), [*PLAIN, *OTHERS, CUT]
    headers = np.array([codecs.read_header(file, pipe.decoding) for file in files])
    assert list(pipe._backend.nvjpeg.decode(files, headers)) == taken


def test_a_mixed_batch_keeps_its_order_and_its_bad_rows():
    files = [OTHERS[0], PLAIN[0], CUT, *OTHERS[1:], *PLAIN[1:]]
    result, expected = pipeline(on_error="skip")(files).cpu(), on_cpu(files, on_error="skip")
    errors = (result.float() - expected).abs().mean(dim=(1, 2, 3))
    assert not errors[[0, 2, 3, 4, 5]].any()
    assert errors.max() < 3  # the decoders may upsample chroma differently; another crop is tens of levels away
    with pytest.raises(BadRowError, match=r"Sample 2.*cut off"):
        pipeline()(files[:3])


def test_a_batch_of_plain_files_is_cropped_from_what_the_decoder_gives():
    pipe, files = pipeline(), PLAIN[:2]
    headers = np.array([codecs.read_header(file, pipe.decoding) for file in files])
    whole = [image.cpu() for image in pipe._backend.nvjpeg.decode(files, headers).values()]
    assert_same(pipe(files), on_cpu(whole))


@needs_cuda
def test_nvjpegs_pixels_are_close_to_libjpegs():
    assert (pipeline()(PLAIN[:2]).cpu().float() - on_cpu(PLAIN[:2])).abs().mean() < 3


def test_a_refused_batch_is_decoded_on_the_cpu(caplog):
    def refuse(*_, **__):
        raise RuntimeError("NVJPEG_STATUS_BAD_JPEG")

    pipe = pipeline()
    pipe._backend.nvjpeg._decode_jpeg = refuse
    assert_same(pipe([JPEG]), on_cpu([JPEG]))
    assert "NVJPEG_STATUS_BAD_JPEG" in caplog.text


def test_it_needs_the_gpu():
    with pytest.raises(ValueError, match="needs device='cuda'"):
        Pipeline(None, decoder="gpu", device=torch.device("cpu"))

"""Turns pictures and uint8 pixels into what an input takes, and says what was done."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from epaudit.base import EpauditError
from epaudit.base.parsing import parse_interval
from epaudit.inputs.roles import channels_last
from epaudit.model.signature import Slot
from epaudit.model.values import Array, dtype_of, is_float
from epaudit.options import Options

SUFFIXES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".avif", ".webp", ".gif", ".jp2", ".tga"),
    *(".bmp", ".dib", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
}
_CHOICES = {
    "resize": ("stretch", "crop", "none"),
    "layout": ("auto", "nchw", "nhwc"),
    "channels": ("rgb", "bgr"),
}
_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_DYNAMIC_SIDE_STEP = 32
_DYNAMIC_SIDE_LIMIT = 1024


def check_options(options: Options) -> None:
    for key, choices in _CHOICES.items():
        if getattr(options, f"image_{key}") not in choices:
            raise EpauditError(f"--image-{key} takes {' or '.join(choices)}")
    if options.image_scale != "imagenet" and not parse_interval(options.image_scale):
        raise EpauditError("--image-scale takes LO:HI, such as 0:1 or 0:255, or imagenet")


def read_image(path: Path, slot: Slot, options: Options) -> tuple[Array, str]:
    if slot.dims is None or len(slot.dims) not in (3, 4):
        raise EpauditError(f"{path} is a picture, but {slot.name!r} takes {slot}; give an array")
    last = channels_last(slot) if options.image_layout == "auto" else options.image_layout == "nhwc"
    dims = slot.dims[-3:]
    channels, height, width = (dims[2], dims[0], dims[1]) if last else dims
    try:
        with Image.open(path) as file:
            if file.mode.startswith(("I", "F")):
                raise EpauditError(f"{path} has more than 8 bits a channel; save it as .npy")
            mode = {1: "L", 4: "RGBA"}.get(channels if isinstance(channels, int) else 3, "RGB")
            picture = ImageOps.exif_transpose(file).convert(mode)
    except Image.DecompressionBombError as error:
        raise EpauditError(f"{path} is too large a picture; scale it down") from error
    shrink = min(1.0, _DYNAMIC_SIDE_LIMIT / max(picture.size))
    across, down = (
        wanted
        if isinstance(wanted, int)
        else max(1, round(own * shrink / _DYNAMIC_SIDE_STEP)) * _DYNAMIC_SIDE_STEP
        for wanted, own in zip((width, height), picture.size, strict=True)
    )
    done = [f"{picture.height}x{picture.width} picture"]
    if options.image_resize != "none" and (across, down) != picture.size:
        if options.image_resize == "crop":
            picture = ImageOps.fit(picture, (across, down), Image.Resampling.BILINEAR)
        else:
            picture = picture.resize((across, down), Image.Resampling.BILINEAR)
        done.append(
            f"{'cropped' if options.image_resize == 'crop' else 'stretched'} to {down}x{across}"
        )
    pixels, scaling = scale_pixels(np.atleast_3d(np.asarray(picture)), -1, slot, options)
    if options.image_channels == "bgr" and mode == "RGB":
        pixels, mode = pixels[..., ::-1], "BGR"
    pixels = pixels if last else pixels.transpose(2, 0, 1)
    if len(slot.dims) == 4:
        batch = slot.dims[0] if isinstance(slot.dims[0], int) else 1
        pixels = np.repeat(pixels[None], batch, axis=0)
    done += ["grey" if mode == "L" else mode, "NHWC" if last else "NCHW", scaling]
    return pixels, ", ".join(done) + " (change with the --image-* flags)"


def scale_pixels(pixels: Array, axis: int, slot: Slot, options: Options) -> tuple[Array, str]:
    """`axis` is that of the channels."""
    if not is_float(slot.dtype):
        return pixels, "0..255"
    unit = pixels / np.float32(255)
    if options.image_scale == "imagenet":
        if pixels.shape[axis] != 3:
            raise EpauditError("--image-scale imagenet needs three channels; give LO:HI")
        mean, deviation = _IMAGENET
        scaled = np.moveaxis((np.moveaxis(unit, axis, -1) - mean) / deviation, -1, axis)
        return scaled.astype(dtype_of(slot.dtype)), "ImageNet mean and deviation"
    low, high = parse_interval(options.image_scale) or (0, 1)
    scaled = low + pixels * ((high - low) / 255)
    return scaled.astype(dtype_of(slot.dtype)), f"scaled to {low:g}..{high:g}"

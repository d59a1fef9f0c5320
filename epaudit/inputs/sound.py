"""Turns a recording into what a speech encoder takes: its samples, or Whisper's spectrogram."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from epaudit.base import EpauditError
from epaudit.base.errors import needed
from epaudit.model.signature import Slot
from epaudit.model.values import Array, dtype_of, is_float

SUFFIXES = {".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif"}
_DYNAMIC_RANGE = 8.0  # decades below the loudest band


def read_sound(path: Path, slot: Slot, setting: Callable[..., Any]) -> tuple[Array, str]:
    """For one input, with words on what was done. `setting` looks into the model's configs."""
    dims, extractor = slot.dims or (None, None), setting("feature_extractor_type") or ""
    sizes = [size if isinstance(size, int) else 0 for size in dims]
    is_spectrogram = len(dims) == 3 and sizes[1] != 1
    is_whisper = "Whisper" in extractor or (not extractor and slot.name == "input_features")
    if not is_float(slot.dtype) or len(dims) > 3 or (is_spectrogram and not is_whisper):
        raise EpauditError(
            f"of a sound, epaudit makes samples or Whisper's spectrogram, and {slot.name!r} takes "
            f"{slot}; save its features as .npy"
        )
    ear = Ear(setting, sizes[1] if is_spectrogram else None)
    ear.length = ear.length if is_spectrogram else sizes[-1] or ear.length
    samples = ear.read(path)
    done = [f"at {ear.rate:,} Hz"]
    done += [f"cut to {ear.length / ear.rate:g} s"] * (samples.size > ear.length)
    if is_spectrogram:
        values, done = ear.features(samples), [*done, "as a log-mel spectrogram"]
    else:
        values = samples[: ear.length]
        if setting("do_normalize"):
            values = (values - values.mean()) / np.sqrt(values.var() + 1e-7)
            done.append("normalised")
        values = np.pad(values, (0, max(0, sizes[-1] - values.size)))
    lead = [size or 1 for size in sizes[: -values.ndim]]
    filled = np.broadcast_to(values, (*lead, *values.shape))
    return filled.astype(dtype_of(slot.dtype), order="C"), ", ".join(done)


class Ear:
    """With the sizes in a model's preprocessor_config.json, or else Whisper's usual ones."""

    def __init__(self, setting: Callable[..., Any], bands: int | None) -> None:
        self.rate: int = setting("sampling_rate") or 16000
        self.length: int = setting("n_samples") or 30 * self.rate
        self._width, self._hop = setting("n_fft") or 400, setting("hop_length") or 160
        self._bands = bands or setting("feature_size", "num_mel_bins") or 80

    def read(self, path: Path) -> Array:
        """In one channel, at the model's rate. It is cut a second past what the model hears."""
        soundfile, soxr = (needed(name, "text", "reading sound") for name in ("soundfile", "soxr"))
        try:
            with path.open("rb") as file, soundfile.SoundFile(file) as sound:
                most, rate = (self.length // self.rate + 1) * sound.samplerate, sound.samplerate
                samples = sound.read(most, "float32", always_2d=True).mean(1)
        except (OSError, soundfile.SoundFileError) as error:
            said = getattr(error, "error_string", None) or getattr(error, "strerror", error)
            raise EpauditError(
                f"cannot read {path} as sound: {str(said).rstrip('.')}; give a .wav file"
            ) from error
        if not samples.size:
            raise EpauditError(f"{path} holds no sound; record it again")
        return np.asarray(samples if rate == self.rate else soxr.resample(samples, rate, self.rate))

    def hum(self, seed: int) -> Array:
        """A few seconds of a voice-like tone, where the user has given no recording."""
        random, time = np.random.default_rng(seed), np.arange(4 * self.rate) / self.rate
        pitch = 130 + 40 * np.sin(time * random.uniform(2, 5))
        phase = 2 * np.pi * np.cumsum(pitch) / self.rate
        tone = sum(
            np.sin(n * phase) * (1 + np.sin(time * random.uniform(3, 9))) / n for n in range(1, 24)
        )
        return np.asarray(
            0.05 * tone * np.sin(7 * time) ** 2 + 1e-3 * random.standard_normal(time.size)
        )

    def features(self, samples: Array) -> Array:
        """As [bands, frames]."""
        heard = np.pad(samples[: self.length], (0, max(0, self.length - samples.size)))
        centred = np.pad(heard.astype(np.float64), self._width // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, self._width)[:: self._hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self._width + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters() @ power.T, 1e-10))
        return np.asarray((np.maximum(levels, levels.max() - _DYNAMIC_RANGE) + 4) / 4, np.float32)

    def _filters(self) -> Array:
        """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
        growth = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(8) / growth, self._bands + 2)
        edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(growth * (mels - 15)))[:, None]
        low, middle, high = edges[:-2], edges[1:-1], edges[2:]
        hertz = np.fft.rfftfreq(self._width, 1 / self.rate)
        slopes = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
        return np.asarray(np.maximum(slopes, 0) * 2 / (high - low))

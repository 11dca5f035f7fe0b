"""JSON and safetensors files that carry their own SHA-256, so that each is replaced and checked alone."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fastkge.atomic import staged
from fastkge.errors import UserError

Record = dict[str, Any]


def write_bytes(path: Path, content: bytes) -> None:
    with staged(path) as partial:
        partial.write_bytes(content)


def read_bytes(path: Path, sha256: str) -> bytes:
    with _reading(path):
        content = path.read_bytes()
        _verify(hashlib.sha256(content).hexdigest(), sha256)
    return content


def write_record(path: Path, record: Record) -> None:
    write_bytes(path, json.dumps({**record, "sha256": _digest(record, {})}, indent=1).encode() + b"\n")


def read_record(path: Path) -> Record:
    with _reading(path):
        record: Record = dict(json.loads(path.read_bytes()))
        _verify(record.pop("sha256"), _digest(record, {}))
    return record


def write_tensors(path: Path, tensors: Mapping[str, Tensor], record: Record) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"record": json.dumps(record), "sha256": _digest(record, stored)}
    write_bytes(path, safetensors.torch.save(stored, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Record]:
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        names, metadata = file.keys(), file.metadata()
        tensors = {name: file.get_tensor(name).clone() for name in names}  # a clone outlives the mapped file
        record: Record = json.loads(metadata["record"])
        _verify(metadata["sha256"], _digest(record, tensors))
    return tensors, record


def _digest(record: Record, tensors: Mapping[str, Tensor]) -> str:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([record, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _verify(found: str, expected: str) -> None:
    if found != expected:
        raise ValueError("its checksum does not match")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is truncated or altered: {error}") from error

"""Models of transformers, diffusers and timm, with inputs made up to fit them."""

import inspect
import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rocmfx import _torch, messages
from rocmfx.cli.loading import Loaded, Request, library
from rocmfx.messages import UsageError, unknown
from rocmfx.problems import dtype_name

_TOKENS = 512
_PROMPT_TOKENS = 77
_OWN_FILE = "describe the model and its inputs in FILE.py:FUNCTION"


def from_timm(name: str, request: Request) -> Loaded:
    timm = library("timm")
    if not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())
    model = timm.create_model(name)
    return Loaded(model, (torch.randn(request.batch, *model.pretrained_cfg["input_size"]),))


def from_hub(name: str, request: Request) -> Loaded:
    path, settings = _configuration(name)
    if "_class_name" in settings:
        loaded = from_diffusers(settings, request)
    else:
        loaded = _from_settings(name, path, settings, request)
    return replace(loaded, notes=list(_unmodelled(settings, request)))


def _unmodelled(settings: dict[str, Any], request: Request) -> Iterator[str]:
    """Libraries quantise as they load weights, so a model built without any is not quantised."""
    parts = [settings, *(part for part in settings.values() if isinstance(part, dict))]
    if given := next(filter(None, (part.get("quantization_config") for part in parts)), None):
        method = given.get("quant_method") if isinstance(given, dict) else None
        yield (
            f"its quantization_config{f' ({method})' if method else ''} is not modelled: every "
            f"layer here is in {dtype_name(request.dtype)}. For the quantised layers, load the "
            "checkpoint in FILE.py:FUNCTION."
        )


def _from_settings(name: str, path: Path, settings: dict[str, Any], request: Request) -> Loaded:
    transformers = library("transformers")
    is_known = settings.get("model_type") in transformers.CONFIG_MAPPING
    if not is_known and "auto_map" in settings and not request.trust_remote_code:
        raise UsageError(f"{name} needs its own code: read it, then pass --trust-remote-code")
    try:
        with tempfile.TemporaryDirectory() as folder:
            # transformers cannot read a byte-order mark, so it gets the settings as we read them.
            (Path(folder) / "config.json").write_text(json.dumps(settings), encoding="utf-8")
            has_own_code = request.trust_remote_code and "auto_map" in settings
            config = transformers.AutoConfig.from_pretrained(
                folder if is_known and not has_own_code else name,
                trust_remote_code=request.trust_remote_code,
            )
        return from_transformers(config, request)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"no model can be built from {path} ({messages.one_line(error)}): "
            "mend it, or update transformers"
        ) from error


def _configuration(name: str) -> tuple[Path, dict[str, Any]]:
    """A model's config.json, or that of a pipeline's denoiser."""
    folder, failures = Path(name).expanduser(), []
    for file in ("config.json", "transformer/config.json", "unet/config.json"):
        try:
            if folder.exists():
                path = folder if folder.is_file() else folder / file
            else:
                path = Path(library("huggingface_hub").hf_hub_download(name, file))
            settings = json.loads(path.read_text(encoding="utf-8-sig"))
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise UsageError(
                f"{path} is not valid JSON ({error}): mend it or download it again"
            ) from error
        except UsageError:
            raise
        except Exception as error:
            failures.append(error)
            continue
        if not isinstance(settings, dict):
            raise UsageError(f"{path} must hold a JSON object: mend it or download it again")
        return path, settings
    mend = "check the name, and log in if the model is gated"
    raise UsageError(f"no config.json was found for {name} ({type(failures[0]).__name__}): {mend}")


def from_transformers(config: Any, request: Request) -> Loaded:
    transformers = library("transformers")
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if kind is None:
        model = transformers.AutoModel.from_config(
            config, trust_remote_code=request.trust_remote_code
        )
    else:
        model = kind(config)
    takes, main = inspect.signature(model.forward).parameters, model.main_input_name
    text, vision = config.get_text_config(), getattr(config, "vision_config", config)
    limit = getattr(text, "max_position_embeddings", None) or _TOKENS
    length = request.length or (limit if 0 < limit < _TOKENS else _TOKENS)
    tokens = torch.randint(3, 16, (request.batch, length))
    inputs: dict[str, Any] = {"use_cache": False} if "use_cache" in takes else {}
    if main == "input_ids":
        inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    elif main == "input_features":
        inputs[main] = torch.randn(
            request.batch, config.num_mel_bins, 2 * config.max_source_positions
        )
    elif main == "input_values":
        is_spectrum = hasattr(config, "num_mel_bins")
        inputs[main] = torch.randn(
            request.batch, *((config.max_length, config.num_mel_bins) if is_spectrum else (80_000,))
        )
    elif main != "pixel_values":
        raise UsageError(f"rocmfx cannot make up this model's {main}: {_OWN_FILE}")
    if main == "pixel_values" or ("pixel_values" in takes and not model.can_generate()):
        size = getattr(vision, "image_size", 224)
        frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
        shape = (
            *frames,
            getattr(vision, "num_channels", 3),
            *((size, size) if isinstance(size, int) else size),
        )
        inputs["pixel_values"] = torch.randn(request.batch, *shape)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens[:, : getattr(config, "max_target_positions", None)]
    return Loaded(model, (), inputs)


def from_diffusers(settings: dict[str, Any], request: Request) -> Loaded:
    diffusers = library("diffusers")
    if not hasattr(diffusers, name := str(settings["_class_name"])):
        raise UsageError(f"diffusers has no {name}: update it, or {_OWN_FILE}")
    kind = getattr(diffusers, name)
    with torch.device("meta"):
        twin = kind.from_config(settings)
    inputs = diffusers_inputs(twin, request)
    return Loaded(kind.from_config(settings), (), inputs)


def diffusers_inputs(on_meta: Any, request: Request) -> dict[str, Any]:
    """Inputs that this model takes, on the default device. Trying a shape on `meta` is cheap."""
    failures = []
    with torch.device("meta"), torch.no_grad():
        for inputs in _denoiser_inputs(on_meta.eval(), request):
            try:
                on_meta(**inputs)
                break
            except Exception as error:
                failures.append(messages.one_line(error))
        else:
            messages.log.debug("the inputs tried failed: %s", failures)
            name = type(on_meta).__name__
            raise UsageError(f"rocmfx cannot make up inputs for {name}: {_OWN_FILE}")
    return list(_denoiser_inputs(on_meta, request))[len(failures)]


def _denoiser_inputs(model: Any, request: Request) -> Iterator[dict[str, Any]]:
    """The same conditioning, with the latent as an image, as tokens, and as two videos."""
    config, takes, batch = model.config, inspect.signature(model.forward).parameters, request.batch

    def setting(*names: str) -> Any:
        values = _torch.tree_leaves([config.get(name) for name in names])
        return next((value for value in values if value), None)

    size, channels = setting("sample_size", "sample_height") or 64, setting("in_channels") or 4
    tokens = request.length or size * size
    rows = next(n for n in range(math.isqrt(tokens), 0, -1) if tokens % n == 0)
    width = setting(
        "joint_attention_dim",
        "caption_channels",
        "text_dim",
        "text_embed_dim",
        "cross_attention_dim",
    )
    given = {
        "timestep": torch.ones(batch, dtype=torch.long),
        "encoder_hidden_states": width and torch.randn(batch, _PROMPT_TOKENS, width),
        "pooled_projections": (pooled := setting("pooled_projection_dim"))
        and torch.randn(batch, pooled),
        "class_labels": None
        if width or not setting("num_embeds_ada_norm", "num_class_embeds")
        else torch.ones(batch, dtype=torch.long),
        "guidance": setting("guidance_embeds") and torch.ones(batch),
        "img_shapes": [[(1, rows, tokens // rows)]] * batch,
        "img_ids": torch.zeros(tokens, 3),
        "txt_ids": torch.zeros(_PROMPT_TOKENS, 3),
        "added_cond_kwargs": {
            "resolution": torch.ones(batch, 2),
            "aspect_ratio": torch.ones(batch, 1),
        },
    }
    if config.get("addition_embed_type") == "text_time":
        rest = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        given["added_cond_kwargs"] = {
            "text_embeds": torch.randn(batch, rest),
            "time_ids": torch.ones(batch, 6),
        }
    given = {name: value for name, value in given.items() if name in takes and value is not None}
    for shape in (
        (channels, size, size),
        (tokens, channels),
        (channels, 2, size, size),
        (2, channels, size, size),
    ):
        yield {next(iter(takes)): torch.randn(batch, *shape), **given}

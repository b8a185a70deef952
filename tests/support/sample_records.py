"""Reports and manifests made by hand, for tests that need no real export."""

import random

from fp4mix.output.manifest import ComponentRecord, FileRecord, Manifest, SourceRecord, Variant
from fp4mix.output.report import ActivationRange, ExpertTokens, MatrixError, Quality, VariantReport


def quality(kld=0.05, **changes):
    fields = {
        "kld": kld,
        "kld_stderr": 0.001,
        "kld_p99": 0.4,
        "same_top": 0.875,
        "perplexity": 12.5,
        "source_perplexity": 12.0,
        "text": "test.txt",
        "text_sha256": "a" * 64,
        "chunks": 4,
        "chunk_tokens": 512,
        "weights_only": False,
    }
    return Quality(**(fields | changes))


def variant(name="mlp-nvfp4", target="vllm", size=100, format="nvfp4-w4a16", **changes):
    file = f"tiny-{name}.gguf" if target == "gguf" else "model.safetensors"
    fields = {
        "name": name,
        "target": target,
        "recipe": {"version": 1, "rules": [{"match": "*", "format": format}], "rounding": "search"},
        "fingerprint": "f" * 64,
        "tools": {"fp4mix": "0.1.0"},
        "components": [ComponentRecord(component="MLP", format=format, tensors=3, parameters=160, bytes=90)],
        "files": {file: FileRecord(size=size, sha256="b" * 64)},
    }
    return Variant(**(fields | changes))


def manifest(*variants, name="acme/tiny", repo_id="acme/tiny", **changes):
    source = SourceRecord(name=name, repo_id=repo_id, revision=repo_id and "c" * 40, tensor_bytes=320)
    return Manifest(source=source, variants=list(variants) or [variant()], **changes)


def variant_report(name="mlp-nvfp4", **changes):
    return VariantReport(name=name, tensor_bytes=90, bits_per_weight=4.5, **changes)


def bolt_sized_report():
    """Random figures for 88 layers, 13,840 experts and 27,760 matrices."""
    draw = random.Random(0)
    matrices, experts, activations = [], [], []
    for layer in range(88):
        if layer % 11 == 10:
            continue
        prefix = f"language_model.backbone.layers.{layer}.mixer"
        if layer % 11 % 2:
            experts.append(
                ExpertTokens(layer=layer, tokens=[int(draw.lognormvariate(6, 2.2)) for _ in range(346)])
            )
            names = [
                f"{prefix}.experts.{index}.{part}_proj" for index in range(346) for part in ("up", "down")
            ]
            component, format, bits, error = "routed experts", "nvfp4-w4a16", 4.5, 0.09
        else:
            names = [f"{prefix}.in_proj", f"{prefix}.out_proj"]
            component, format, bits, error = "Mamba projections", "fp8", 8.0, 0.026
        place = {"layer": layer, "component": component}
        activations.append(
            ActivationRange(name=names[0], amax=draw.lognormvariate(2 + layer / 30, 0.6), **place)
        )
        for name in names:
            errors = {
                "weight_error": error * draw.uniform(0.9, 1.2),
                "output_error": error * draw.uniform(0.2, 0.7),
            }
            matrices.append(MatrixError(name=name, format=format, bits=bits, **errors, **place))
    return VariantReport(
        name="nemotron-bolt",
        tensor_bytes=47_772_692_520,
        bits_per_weight=5.1,
        matrices=matrices,
        experts=experts,
        activations=activations,
    )

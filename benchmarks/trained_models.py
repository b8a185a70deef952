"""The trained models that the benchmarks measure, at the commits that the recorded figures come from."""

from huggingface_hub import snapshot_download

MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "0da7a48b0276d500ce5922fd2b33944091fc6c09"),
}


def download(model):
    repo_id, commit = MODELS[model]
    return snapshot_download(
        repo_id, revision=commit, allow_patterns=["*.json", "*.safetensors", "merges.txt"]
    )

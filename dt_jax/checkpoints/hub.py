"""Run directories on the Hugging Face Hub."""

import re
from pathlib import Path

from dt_jax.common.errors import UserError, describe_error

HUB_PREFIX = "hf://"
_URL = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<path>.*))?")


def download_directory(url: str) -> Path:
    """Downloads hf://USER/NAME[@REVISION][/PATH] to the Hub's cache, and returns its directory."""
    from huggingface_hub import snapshot_download

    if not (match := _URL.fullmatch(url)) or ".." in url.split("/"):
        raise UserError(f"{url} must have the form hf://USER/NAME[@REVISION][/PATH].")
    path = (match["path"] or "").strip("/")
    try:
        snapshot = snapshot_download(
            match["repository"],
            revision=match["revision"],
            allow_patterns=f"{path}/*" if path else None,
        )
    except Exception as error:  # the Hub's client has no one error type
        raise UserError(f"Failed to download {url}: {describe_error(error)}") from error
    return Path(snapshot, path)

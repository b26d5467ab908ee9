"""HTTP image URLs: recognition, redaction and download paths."""

import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from cutline.media.images import RAW_SUFFIXES, is_image_name
from cutline.storage.cache import compute_cache_key
from cutline.storage.paths import remove_login

# The parameters of signed URLs (S3, CloudFront, Google Cloud, Azure, imgix) and of API keys
_CREDENTIAL_NAME = re.compile(
    r"sig(?:n|$)|token|secret|pass|pwd|auth|credential|session|hmac|jwt|policy|expir|accessid|key(?:$|.*id$)"
    r"|^x-(?:amz|goog)-|^(?:s|s[eprtv]|spr|sk\w+|code)$",
    re.IGNORECASE,
)
_RANDOM_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).{20}")
_PATH_OR_FRAGMENT_PARAMETER = re.compile(r";(\w+)=[^;/?#]*|#(\w+)=.*")  # As in ;jsessionid=1 and #access_token=1
_PATH_SIGNATURE = re.compile(r"/s--[\w-]{8,64}--(?=/)")  # Cloudinary


def is_http_url(name: str) -> bool:
    return name[:8].lower().startswith(("http://", "https://"))


def get_url_path(url: str) -> str:
    """Return the percent-decoded host and path, without the query and the fragment."""
    return unquote(url.partition("://")[2].partition("#")[0].partition("?")[0])


def is_image_name_or_url(name: str) -> bool:
    """Like `is_image_name`, but also true for a URL with a query, such as Shopify's `a.jpg?v=1`."""
    return is_image_name(name) or (is_http_url(name) and is_image_name(get_url_path(name)))


def redact_url(text: str) -> str:
    """Remove the login and the signature from a URL in a table. Parameters that select the image stay.

    `redact_secrets` removes the whole query, which would give `image?id=1` and `image?id=2` the same name.
    """
    if "://" not in text:
        return text
    text = _PATH_OR_FRAGMENT_PARAMETER.sub(
        lambda match: "" if _CREDENTIAL_NAME.search(match[1] or match[2]) else match[0], remove_login(text)
    )
    base, separator, query = _PATH_SIGNATURE.sub("", text).partition("?")
    parameters, safe_parameters = query.split("&"), []
    for parameter in parameters:
        name, _, value = unquote(parameter).partition("=")
        if _CREDENTIAL_NAME.search(name):
            continue
        if _RANDOM_VALUE.match(value or name) and not (name.lower() == "id" or is_image_name(value)):
            parameter = (
                f"~{compute_cache_key(parameter)[:12]}"  # A secret or the image's identifier: the hash suits both.
            )
        safe_parameters.append(parameter)
    if safe_parameters == parameters:
        return base + separator + query
    return base if is_image_name(base) else f"{base}?{'&'.join(safe_parameters)}".removesuffix("?")


def get_download_path(directory: Path, url: str) -> Path:
    """Return the cache path for `url`. Only RAW files keep their extension, which decoding needs."""
    name, suffix = compute_cache_key(url), PurePosixPath(get_url_path(url)).suffix.lower()
    return directory / name[:2] / (name + suffix * (suffix in RAW_SUFFIXES))

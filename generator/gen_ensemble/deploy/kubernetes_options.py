"""The flags of `deploy kubernetes`, and the values that Kubernetes would refuse for them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from gen_ensemble.errors import Problem, SpecError, suggest

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_SUBDOMAIN = rf"(?![^/]{{254}}){_LABEL}(\.{_LABEL})*"
_PATH = r"(/(?!\.\.?(/|$))[^/\x00-\x1f]+)*/?"
_NUMBER = r"(?=[\d.]*[1-9])\d{1,9}(\.\d{1,3})?"
# KServe makes one DNS label, of at most 63 characters, out of NAME-predictor-NAMESPACE.
_LONGEST_DEFAULT = 32
_IMAGE = r"[A-Za-z0-9](?!.*://)[\w./:@-]*"
_URL = r"https?://[^\s/@]+(/\S*)?"


@dataclass(frozen=True)
class KubernetesOptions:
    image: str
    kserve: bool
    name: str | None
    namespace: str | None
    control: str
    source: str | None
    metrics: bool
    min_replicas: int | None
    max_replicas: int | None
    cpu: str | None
    memory: str | None
    service_account: str | None
    feast_url: Sequence[str]
    feast_secret: str | None
    gateway_image: str | None
    gateway_secret: str | None

    @property
    def watches(self) -> bool:
        return self.control != "none"

    @property
    def replicas(self) -> tuple[int, int]:
        # A request to load reaches only one pod.
        least, most = (1, 1) if self.control == "explicit" else (2, 10)
        least = self.min_replicas or min(least, self.max_replicas or least)
        return least, self.max_replicas or max(least, most)


def default_name(entry: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", entry.removesuffix("_ens").lower()).strip("-")
    name = name if name[:1].isalpha() else f"m-{name}"
    if len(name) <= _LONGEST_DEFAULT:
        return name
    return f"{name[: _LONGEST_DEFAULT - 7].rstrip('-')}-{hashlib.sha256(entry.encode()).hexdigest()[:6]}"


def check_options(options: KubernetesOptions, name: str) -> None:
    if problems := list(_problems(options, name)):
        raise SpecError.of(problems)


def _problems(options: KubernetesOptions, name: str) -> Iterator[Problem]:
    for flag, pattern, remedy in (
        ("image", _IMAGE, "Give the pushed image, as REGISTRY/IMAGE:TAG."),
        ("name", rf"(?=[a-z]){_LABEL}", "Use up to 63 of a-z, 0-9 and inner -, with a letter first."),
        ("namespace", _LABEL, "Use up to 63 of a-z, 0-9 and inner -."),
        ("control", "none|poll|explicit", "Choose from: none, poll, explicit."),
        ("source", rf"(gs://[a-z0-9][a-z0-9._-]*|pvc://{_LABEL}){_PATH}", "Give gs://BUCKET/PATH or pvc://CLAIM/PATH."),
        ("cpu", rf"{_NUMBER}|[1-9]\d{{0,8}}m", "Give cores, such as 2 or 500m."),
        ("memory", rf"{_NUMBER}[MGT]i?", "Give a size with its unit, such as 4Gi."),
        ("service_account", _SUBDOMAIN, "Give the name of a Kubernetes service account."),
        ("feast_secret", _SUBDOMAIN, "Give the name of a Secret."),
        ("gateway_image", _IMAGE, "Give the pushed image, as REGISTRY/IMAGE:TAG."),
        ("gateway_secret", _SUBDOMAIN, "Give the name of a Secret."),
    ):
        value = getattr(options, flag)
        if value is not None and not (value.isprintable() and re.fullmatch(pattern, value, re.ASCII)):
            yield Problem(f"{value!r} is not valid here", remedy, "--" + flag.replace("_", "-"))
    if options.kserve and len(host := f"{name}-predictor-{options.namespace or 'default'}") > 63:
        yield Problem(f"KServe's host name, {host}, would be over 63 characters", "Give a shorter one.", "--name")
    if options.kserve and options.gateway_image:
        cause = "KServe's clients expect Triton's own protocol, which the gateway does not serve"
        yield Problem(cause, "Leave --kserve out, for a Deployment with the gateway.", "--gateway-image")
    if options.gateway_secret and not options.gateway_image:
        yield Problem("there is no gateway to ask for the key", "Add --gateway-image.", "--gateway-secret")
    if options.watches and options.source is None:
        remedy = "Add --source with the place that `publish` writes to: gs://BUCKET/PATH or pvc://CLAIM/PATH."
        yield Problem("there is nothing to watch", remedy, "--control")
    least, most = options.replicas
    if most < least:
        yield Problem(f"it is below --min-replicas, {least}", "Raise it.", "--max-replicas")


def feast_urls(given: Sequence[str], tables: Collection[str]) -> dict[str, str]:
    """By table. One that is named wins over an address for all."""
    shared: dict[str, str] = {}
    own = {}
    for text in given:
        match = re.fullmatch(rf"(?:(.+?)=)??({_URL})", text)
        if not match or not text.isprintable():  # it is not quoted, since it could hold a password
            remedy = "Give http://HOST:PORT or TABLE=http://HOST:PORT. A token belongs in the Secret."
            raise SpecError("this is not an address of Feast", remedy, where="--feast-url")
        if match[1] is None:
            shared = dict.fromkeys(tables, match[2])
        elif match[1] in tables:
            own[match[1]] = match[2]
        else:
            raise SpecError(f"there is no live table {match[1]!r}", suggest(match[1], tables), where="--feast-url")
    return shared | own

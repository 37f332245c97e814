"""The shared secrets that webhooks are signed with."""

import re
from collections.abc import Sequence

from temporal_once.errors import ConfigurationError

Secrets = str | Sequence[str]  # several during a rotation
_HALF_OF_A_KEY_PAIR = re.compile(r"wh[ps]k_|-----BEGIN |ssh-(rsa|ed25519) ", re.IGNORECASE)


def listed_secrets(secrets: Secrets, expected: str, form: str = r".*\S.*") -> list[str]:
    """Each must match `form`, which `expected` puts in words. No error quotes a secret."""
    listed = [secrets] if isinstance(secrets, str) else secrets
    if not (isinstance(listed, Sequence) and listed and all(isinstance(s, str) for s in listed)):
        raise ConfigurationError(f"A webhook secret is missing. Give {expected}.")
    if any(_HALF_OF_A_KEY_PAIR.search(secret) for secret in listed):
        raise ConfigurationError(
            "A webhook secret is half of a key pair, and anyone could sign with a public key that "
            f"was used as a secret. Give {expected}, or check the signature in a source's verify=."
        )
    if not all(re.fullmatch(form, secret.strip(), re.DOTALL) for secret in listed):
        raise ConfigurationError(f"A webhook secret is empty or malformed. Give {expected}.")
    return list(listed)

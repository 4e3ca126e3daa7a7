"""Certificates for TLS on loopback."""

import functools
import subprocess
import tempfile

_scratch = tempfile.TemporaryDirectory(prefix="rankwise-certificates-")


def openssl(*arguments):
    subprocess.run(["openssl", *arguments], check=True, capture_output=True, timeout=60)


@functools.cache
def self_signed(name):
    """The paths of a certificate for 127.0.0.1, which is its own authority, and of its key."""
    certificate, key = f"{_scratch.name}/{name}.crt", f"{_scratch.name}/{name}.key"
    openssl(
        *("req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-out", certificate, "-keyout", key),
    )
    return certificate, key

"""What programs need of /etc. It holds secrets, so they do not get all of it."""

import glob
import os
import re
import stat

_ALWAYS = """
    alternatives ld.so.cache passwd group nsswitch.conf localtime os-release protocols services
    mime.types java* maven m2.conf fonts ssl/openssl.cnf pki/tls/openssl.cnf crypto-policies
"""
_TRUST = " ssl/certs ssl/cert.pem pki/tls/certs pki/ca-trust"
_WITH_NETWORK = " resolv.conf hosts host.conf gai.conf"
# Programs do without these, but fail on one that they can see and not read.
_IF_SEEN = " timezone debian_version apache2/mime.types httpd/conf/mime.types python3* gitconfig"
# In a file of settings, Maven's or git's.
_COMMENT = re.compile(rb"<!--.*?-->", re.DOTALL)
_SECRET = re.compile(
    rb"<(password|passphrase|httpHeaders|properties)>|://[^/<\s]*@|extraheader|password=|token",
    re.IGNORECASE,
)


def paths(with_network: bool, is_visible: bool) -> list[str]:
    """*is_visible* says that commands can see the rest of /etc."""
    names = _ALWAYS + _WITH_NETWORK * with_network + _IF_SEEN * is_visible
    names += _TRUST * (with_network or is_visible)
    found = [path for name in names.split() for path in glob.glob(f"/etc/{name}")]
    return [part for path in found for part in public_parts(path)]


def public_parts(path: str) -> list[str]:
    """*path*, or if it holds something that not everyone may know, the rest of it."""
    try:
        if not (mode := os.stat(path).st_mode) & stat.S_IROTH:
            return []
        if stat.S_ISDIR(mode):
            with os.scandir(path) as entries:
                inside = [(entry.path, entry.is_symlink()) for entry in entries]
            real = [entry for entry, is_link in inside if not is_link]
            parts = [part for entry in real for part in public_parts(entry)]
            if parts == real:
                return [path]
            links = [entry for entry, is_link in inside if is_link and os.path.isfile(entry)]
            return parts + [part for entry in links for part in public_parts(entry)]
        if path.endswith((".xml", "/gitconfig")):
            with open(path, "rb") as file:
                return [] if _SECRET.search(_COMMENT.sub(b"", file.read())) else [path]
    except OSError:
        return []
    return [path] if stat.S_ISREG(mode) else []

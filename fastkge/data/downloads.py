"""Public benchmark graphs, downloaded once into a cache and checked against their SHA-256."""

import os
from pathlib import Path
from typing import NamedTuple

from fastkge.errors import UserError


class Download(NamedTuple):
    archive: str
    sha256: str


BASE_URL = "https://raw.githubusercontent.com/TimDettmers/ConvE/f3c0eb286025410fa5b4c04696c918264163d0ca/"
DOWNLOADS = {
    "fb15k-237": Download(
        "FB15k-237.tar.gz", "311df7930f842a02979eaa7a802484a6afe62303c07f915f1e6edbc30cbe05e8"
    ),
    "wn18rr": Download("WN18RR.tar.gz", "1eb9152f804c140d163462c0d49f65e5a0b30ab5fbb375c5e3353c11a6249060"),
    "umls": Download("umls.tar.gz", "26223aa91f0ec8db2324e0f489b9a4425e04d1d0df72ce5cfd62af4b91aee6fd"),
    "kinship": Download("kinship.tar.gz", "a3cb9ca67213eb38133aebc12901195e283d844ebd59f1a6cbf2d4fa12ced4e6"),
}


def fetch(name: str) -> Path:
    """The path of a known graph's archive, downloaded unless the cache holds it with the right checksum."""
    import pooch

    archive, sha256 = DOWNLOADS[name]
    cache = Path(os.environ.get("FASTKGE_CACHE") or pooch.os_cache("fastkge")).expanduser()
    url = BASE_URL + archive
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", fname=archive, path=cache))
    except (OSError, ValueError) as error:  # requests raises OSError, and a wrong checksum ValueError
        stale = ", in place of the file there, whose checksum is wrong" if (cache / archive).is_file() else ""
        raise UserError(
            f"Could not download {name}. Fetch {url} on another machine and put it at {cache / archive}"
            f"{stale} (FASTKGE_CACHE chooses the folder). The cause: {error}"
        ) from error

"""The commands of the serving image: `start BAKED_ROOT BAKED_ENTRY [ROOT] [FLAGS]`, and `alive`."""

from __future__ import annotations

import logging
import sys

from gen_ensemble.deploy.entrypoint.liveness import check_alive
from gen_ensemble.deploy.entrypoint.settings import read_settings
from gen_ensemble.deploy.entrypoint.start import start
from gen_ensemble.errors import Error
from gen_ensemble.repository.relocation import Unmovable


def main(command: str, *arguments: str) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s gen-ensemble %(levelname)s: %(message)s")
    try:
        if command == "alive":
            check_alive()
            return 0
        baked_root, baked_entry, *given = arguments
        return start(read_settings(baked_root, given), baked_root, baked_entry)
    except (Error, Unmovable, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status if isinstance(error, Error) else 1

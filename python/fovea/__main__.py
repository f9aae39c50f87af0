"""The `fovea` command, which hands over to the program that the package carries."""

import os
import sys
from pathlib import Path

from fovea import _native


def main() -> None:
    # It lies beside the extension, which in an editable installation is not beside this file.
    os.execv(Path(_native.__file__).with_name("fovea"), ["fovea", *sys.argv[1:]])


if __name__ == "__main__":
    main()

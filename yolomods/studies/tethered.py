"""Runs a yolomods command until its standard input closes, so that it never outlives the study that started it."""

import os
import runpy
import threading

if __name__ == "__main__":
    threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
    runpy.run_module("yolomods", run_name="__main__")

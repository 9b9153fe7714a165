"""With this folder on PYTHONPATH, a worker has no model, and the core and the frontends answer a census."""

import os
import sys

if sys.orig_argv[-1] == "cypris_workers":
    import hollow_worker

    sys.modules["cypris_workers.worker"] = hollow_worker
elif sys.orig_argv[-1] in ("cypris_engine", "cypris.http"):
    import census

    census.answer_at(os.path.join(os.environ["HOLLOW_FOLDER"], sys.orig_argv[-1]))

"""Makes `deep_ep` another name for `warpwire.deep_ep`.

`warpwire deep-ep` puts this folder first in PYTHONPATH.
"""

import sys

from warpwire import deep_ep

sys.modules[__name__] = deep_ep

"""What every qkit package needs to register its operations and to run their kernels.

Each package ships the same bytes, so that it installs alone. Edit the copy in qkit-codebooks, and then run
`nox -s runtime` to update the others.
"""

PACKAGE = __name__.partition(".")[0]
DISTRIBUTION = PACKAGE.replace("_", "-")

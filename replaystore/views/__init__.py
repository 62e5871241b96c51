"""A view is a snapshot and a selection of its episodes. `Dataset` is the public face of one."""

# The Ascend backend. It opens CANN at run time, so building it needs none.

"""Which tokens run in each step. Nothing here touches a tensor."""

"""LoRA: the weights are frozen, and each target trains an update B A of low rank (Hu et al., 2021).

The layers always hold the *merged* weights, W + scale B A, rounded to the model's dtype. So the forward pass
is that of the servers, even in bfloat16, and syncs and exports need to know nothing of LoRA. W itself waits
in host memory, and is merged anew after each update: subtracting an update would not give it back.

    adapter.py    one layer's factors, and the hook that gives them their gradients
    adapters.py   all of a rank's: attaching, merging, switching off and gathering them
    checks.py     what a config cannot ask for
"""

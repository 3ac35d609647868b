"""AMD GPUs, through sysfs and KFD. The amdsmi package is avoided: the wrong version breaks `import torch`."""

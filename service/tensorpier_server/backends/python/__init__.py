"""An instance of a Python model. It may run on another Python, from 3.8 on, which need have nothing but numpy."""

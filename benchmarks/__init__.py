"""Long runs that measure what the docs state. Start each as a module, in the checkout's root."""

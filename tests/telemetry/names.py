"""Names that are markup to a browser, to rich and to Prometheus."""

MARKUP = '<img src=x onerror="window.ran=1">[/red]\\'
MARKUP_MODEL = '<b id="bold">[blink]&amp;#?%'

"""Front ends in processes of their own.

The engine's process has a `FrontEndPool`, with a `FrontEndLink` for each. In the other process, `main` runs a
`FrontEnd` on the proxies of an `EngineLink`.
"""

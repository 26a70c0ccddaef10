"""The errors of loading and rendering a chat template."""


class TemplateError(ValueError):
    """A template cannot be loaded, or cannot render a conversation."""


class TemplateArgumentError(TemplateError):
    """A template argument has a reserved name or an invalid value."""


class TemplateRenderError(TemplateError):
    """The template raised an exception. Only this error triggers a fallback rendering."""


class TemplateProcessError(TemplateError):
    """The process that runs templates stalled or exited. The same request may succeed later."""


class TemplateLimitError(TemplateError):
    """A limit on time, memory or size was exceeded."""


class PromptTooLongError(TemplateLimitError):
    """A conversation is too large for any model, and was not rendered."""

"""The number format, date format and collation language of a Windows locale id."""

from locale import windows_locale

from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.translation.output_values import RawSettings

# A language code covers all its regions, except those in `_DECIMAL_POINT_LOCALES`.
_DECIMAL_COMMA_LOCALES = {
    *("af", "az", "be", "bg", "bs", "ca", "cs", "da", "de", "el", "es", "et", "eu", "fi", "fo"),
    *("fr", "gl", "hr", "hu", "hy", "id", "is", "it", "ka", "kk", "ky", "lb", "lt", "lv", "mk"),
    *("nb", "nl", "nn", "pl", "pt", "ro", "ru", "sk", "sl", "sq", "sr", "sv", "tr", "tt", "uk"),
    *("uz", "vi", "en_ZA"),
}
_DECIMAL_POINT_LOCALES = {
    *("de_CH", "de_LI", "it_CH", "es_DO", "es_GT", "es_HN", "es_MX", "es_NI", "es_PA", "es_PE"),
    *("es_PR", "es_SV", "es_US"),
}
_MONTH_FIRST_LOCALES = {
    *("en_US", "es_US", "es_PA", "es_PR", "fil_PH", "zh_CN", "zh_TW", "ja_JP", "ko_KR", "hu_HU"),
    *("lt_LT", "sv_SE", "fr_CA", "en_CA", "en_ZA", "mn_MN", "eu_ES"),
}
"""Includes the year-first locales, in which the month also precedes the day."""
_NEUTRAL_LOCALE_IDS = (0, 127, 1024, 2048, 3072, 4096, 8192)
"""The invariant locale, and the ids that select the host's default locale."""


def _get_locale_name(locale: int) -> str:
    if locale in _NEUTRAL_LOCALE_IDS:
        return "en_US"
    # The bits above the low 16 select only a sort order.
    if name := windows_locale.get(locale & 0xFFFF):
        return name
    # The low 10 bits are the language.
    if name := windows_locale.get(locale & 0x3FF | 0x400):
        return name.partition("_")[0]
    raise UnsupportedError("unsupported locale", str(locale))


def get_locale_settings(locale: int) -> RawSettings:
    """Return the lenient conversion settings in which `locale` differs from US English."""
    name = _get_locale_name(locale)
    settings = {}
    if name not in _DECIMAL_POINT_LOCALES and not _DECIMAL_COMMA_LOCALES.isdisjoint(
        {name, name.partition("_")[0]}
    ):
        settings["decimal_mark"] = ","
    if name not in _MONTH_FIRST_LOCALES:
        settings["date_format"] = "%d/%m/%Y"
    return settings


def get_language(locale: int) -> str:
    """Return the language code of `locale`, such as `en`."""
    return _get_locale_name(locale).partition("_")[0]

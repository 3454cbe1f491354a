#pragma once

#include <gmock/gmock.h>

/// The statement throws `Type`, and its text contains `text`.
#define EXPECT_ERROR(statement, Type, text) \
  EXPECT_THAT([&] { statement; }, testing::ThrowsMessage<Type>(testing::HasSubstr(text)))
